//! Clients and servers that meet through TCP.
//!
//! A client does not know which library its server runs, so its first message is one of UCX's. The
//! bytes that UCX leaves unused in the header hold a magic number, the version and the length of a
//! greeting of the layer above, which ends the message. A server of rucx's answers at once with the
//! magic number and the version, and with a status when its owner has decided. The socket then
//! carries frames. Any other answer, and any client without the number, is for [`meeting`].

use std::{net::SocketAddr, sync::Arc};

use rustix::net::{
    SendFlags, bind, connect, getpeername, getsockname, send, sockopt::set_socket_reuseaddr,
};
use ucs::{
    Error, Result, Status,
    config::Settings,
    os::{Socket, netif::Interface, service::Task},
    wire::VERSION,
};

use super::{Connection, pulse, source, stream};
use crate::{
    Notice, Worker, acceptor,
    cm::{self, FOREIGN},
    handshake,
    interop::{
        Introduction,
        meeting::{self, HEADER},
    },
};

const MAGIC: [u8; 4] = *b"rucC";
/// What each side says first.
const OPENING: [u8; 5] = [MAGIC[0], MAGIC[1], MAGIC[2], MAGIC[3], VERSION];
/// A greeting is no longer.
pub const MAX_GREETING: usize = 1024;
/// Nor is what comes before it for UCX.
const MAX_CARD: usize = 128;
/// Where the unused bytes of a header start.
const UNUSED: usize = 9;

/// Posts a [`Notice::ConnRequest`] for each client until the task is dropped. Returns the address too.
pub fn listen(
    worker: &Arc<Worker>,
    address: SocketAddr,
    cookie: u64,
) -> Result<(SocketAddr, Task)> {
    let (socket, address) = stream::listen(address, &worker.settings)?;
    pulse::start(&socket);
    let worker = worker.clone();
    let task = acceptor::serve_with(acceptor::Lobby::for_clients(), socket, move |socket, _| {
        let worker = worker.clone();
        async move {
            worker.post(Notice::ConnRequest {
                cookie,
                request: Request::read(socket, worker.clone()).await?,
            });
            Some(())
        }
    })?;
    Ok((address, task))
}

/// A client that waits for the server's answer. Dropping it rejects the client.
pub struct Request {
    socket: Option<Socket>,
}

impl Request {
    async fn read(socket: Socket, worker: Arc<Worker>) -> Option<cm::Request> {
        let mut header = [0; HEADER];
        socket.read_exact(&mut header).await.ok()?;
        let local = getsockname(&socket).ok()?.try_into().ok()?;
        let remote = getpeername(&socket).ok()??.try_into().ok()?;
        let Some(rest) = header[UNUSED..].strip_prefix(&MAGIC) else {
            pulse::stop(&socket);
            let way = cm::Way::Ucx(meeting::Request::read(socket, header, worker).await?.into());
            return Some(cm::Request { local, remote, greeting: Vec::new(), way });
        };
        let &[VERSION, low, high] = rest else { return None };
        let length =
            Some(usize::from(u16::from_le_bytes([low, high]))).filter(|it| *it <= MAX_GREETING)?;
        let card = usize::from_le_bytes(*header.first_chunk()?).checked_sub(length);
        let card = card.filter(|card| *card <= MAX_CARD)?;
        let mut greeting = vec![0; card + length];
        socket.read_exact(&mut greeting).await.ok()?;
        greeting.drain(..card);
        socket.write_all(&OPENING, &[]).await.ok()?;
        pulse::stop(&socket);
        let way = cm::Way::Tcp(Self { socket: Some(socket) });
        Some(cm::Request { local, remote, greeting, way })
    }

    /// Closes the socket too.
    pub fn answer(&mut self, status: Status) {
        if let Some(socket) = self.socket.take() {
            _ = send(socket, &[status.0 as u8], SendFlags::NOSIGNAL);
        }
    }

    pub async fn accept(mut self, client: SocketAddr) -> Result<crate::Connection> {
        let socket = self.socket.take().expect("a request is answered once");
        let answered = socket.write_all(&[Status::OK.0 as u8], &[]).await;
        answered.map_err(|error| Error::os(format_args!("answering {client}"), error))?;
        Ok(Connection::ready(socket, 0))
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.answer(Status::REJECTED);
    }
}

/// A connection to a listener, begun so that its local address is known.
pub struct Client {
    socket: Socket,
    begun: rustix::io::Result<()>,
    pub local: SocketAddr,
    server: SocketAddr,
}

impl Client {
    pub fn begin(
        server: SocketAddr,
        from: Option<SocketAddr>,
        interfaces: &[Interface],
        settings: &Settings,
    ) -> Result<Self> {
        let socket = stream::socket(server, settings)?;
        if let Some(from) = from {
            let bound = set_socket_reuseaddr(&socket, true).and_then(|()| bind(&socket, &from));
            bound.map_err(|error| Error::os(format_args!("binding to {from}"), error))?;
        } else if let Some(from) = source::choose(interfaces, server, settings) {
            source::bind_to(&socket, from)?;
        }
        let begun = connect(&socket, &server)
            .or_else(|error| (error == rustix::io::Errno::INPROGRESS).then_some(()).ok_or(error));
        let local = getsockname(&socket).and_then(SocketAddr::try_from);
        Ok(Self {
            local: local.map_err(|error| Error::os("connecting", error))?,
            socket,
            begun,
            server,
        })
    }

    /// Greets the server, and waits for as long as its owner takes to decide.
    pub async fn finish(
        self,
        greeting: &[u8],
        introduction: Introduction,
        worker: &Arc<Worker>,
    ) -> Result<crate::Connection> {
        let settings = &worker.settings;
        let Self { socket, begun, local, server } = self;
        begun.map_err(|error| Error::os("connecting", error))?;
        stream::connect(&socket, server, settings.connect_timeout).await?;
        let reached = getpeername(&socket).ok().flatten().and_then(|it| it.try_into().ok());
        let (side, card) =
            meeting::Side::of_client([local, reached.unwrap_or(server)], introduction, worker)?;
        let header = meeting::header(card.len() + greeting.len(), Status::OK);
        let length = (greeting.len() as u16).to_le_bytes();
        _ = socket
            .write_all(&[&header[..UNUSED], &OPENING, &length, &card, greeting].concat(), &[])
            .await;
        let answer = Self::read_opening(&socket);
        let of_ucx = pulse::expect(&socket, answer, Some(server), settings).await??;
        stream::keep_alive(&socket, settings)?;
        if let Some(header) = of_ucx {
            return side.follow(socket, header).await;
        }
        drop(side);
        let mut verdict = [0];
        socket.read_exact(&mut verdict).await.map_err(|e| Error::os("the server has gone", e))?;
        match Status(verdict[0].cast_signed()) {
            Status::OK => Ok(Connection::ready(socket, 0)),
            verdict => Err(cm::heed(verdict, settings).await),
        }
    }

    /// Gives the header of the answer if that may be UCX's.
    async fn read_opening(socket: &Socket) -> Result<Option<[u8; HEADER]>> {
        let gone = |error| Error::os(format_args!("the server has gone, or {FOREIGN}"), error);
        let mut opening = [0; _];
        socket.read_exact(&mut opening).await.map_err(gone)?;
        if opening == OPENING {
            return Ok(None);
        }
        // UCX's starts with a length, which is short.
        if opening[2..] == [0; 3] {
            let mut header = [0; HEADER];
            header[..opening.len()].copy_from_slice(&opening);
            socket.read_exact(&mut header[opening.len()..]).await.map_err(gone)?;
            return Ok(Some(header));
        }
        if handshake::refusal(Status::EXCEEDS_LIMIT).starts_with(&opening) {
            let mut status = [0];
            socket.read_exact(&mut status).await.map_err(gone)?;
            if status == [Status::EXCEEDS_LIMIT.0 as u8] {
                handshake::accepted(status[0])?;
            }
        }
        Err(Status::UNREACHABLE.because(FOREIGN))
    }
}
