//! Clients and servers: connections made to an IP address, which the listener's owner accepts.
//!
//! The client sends a magic number, the version and a greeting of the layer above. The server
//! answers with the magic number, the version and a status, and the socket then carries frames.

use std::{net::SocketAddr, sync::Arc};

use rustix::net::{
    SendFlags, bind, connect, getpeername, getsockname, send, sockopt::set_socket_reuseaddr,
};
use ucs::{
    Error, Result, Status,
    config::Settings,
    os::{
        Socket,
        service::{self, Task},
    },
    wire::VERSION,
};

use super::{Connection, stream};
use crate::{Notice, Worker, acceptor, handshake};

const MAGIC: [u8; 4] = *b"rucC";
/// A greeting is no longer.
pub const MAX_GREETING: usize = 1024;

fn verdict(status: Status) -> Vec<u8> {
    [&MAGIC[..], &[VERSION, status.0 as u8]].concat()
}

/// Posts a [`Notice::Knocked`] for each client until it is dropped.
pub struct Listener {
    pub address: SocketAddr,
    _task: Task,
}

impl Listener {
    pub fn open(worker: &Arc<Worker>, address: SocketAddr, cookie: u64) -> Result<Self> {
        let (socket, address) = stream::listen(address, &worker.settings)?;
        let worker = worker.clone();
        let task = acceptor::serve(socket, move |socket| {
            let worker = worker.clone();
            async move {
                worker.post(Notice::Knocked { cookie, request: Request::read(socket).await? });
                Some(())
            }
        })?;
        Ok(Self { address, _task: task })
    }
}

/// A client that waits for the server's answer. Dropping it rejects the client.
pub struct Request {
    socket: Option<Socket>,
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub greeting: Vec<u8>,
}

impl Request {
    async fn read(socket: Socket) -> Option<Self> {
        let mut head = [0; 7];
        socket.read_exact(&mut head).await.ok()?;
        let &[VERSION, low, high] = head.strip_prefix(&MAGIC)? else { return None };
        let length = Some(u16::from_le_bytes([low, high]).into())
            .filter(|length| *length <= MAX_GREETING)?;
        let mut greeting = vec![0; length];
        socket.read_exact(&mut greeting).await.ok()?;
        let local = getsockname(&socket).ok()?.try_into().ok()?;
        let remote = getpeername(&socket).ok()??.try_into().ok()?;
        Some(Self { socket: Some(socket), local, remote, greeting })
    }

    /// Tells the client that it has been reached another way, and closes the socket.
    pub fn moved(mut self) {
        self.answer(Status::INPROGRESS);
    }

    fn answer(&mut self, status: Status) {
        if let Some(socket) = self.socket.take() {
            _ = send(socket, &verdict(status), SendFlags::NOSIGNAL);
        }
    }

    pub async fn accept(mut self) -> Result<crate::Connection> {
        let socket = self.socket.take().expect("a request is answered once");
        let answered = socket.write_all(&verdict(Status::OK), &[]).await;
        answered.map_err(|error| Error::os(format_args!("answering {}", self.remote), error))?;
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
        settings: &Settings,
    ) -> Result<Self> {
        let socket = stream::socket(server, settings)?;
        if let Some(from) = from {
            let bound = set_socket_reuseaddr(&socket, true).and_then(|()| bind(&socket, &from));
            bound.map_err(|error| Error::os(format_args!("binding to {from}"), error))?;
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
    pub async fn finish(self, greeting: Vec<u8>, settings: &Settings) -> Result<crate::Connection> {
        let Self { socket, begun, server, .. } = self;
        begun.map_err(|error| Error::os("connecting", error))?;
        stream::connect(&socket, server, settings.connect_timeout).await?;
        stream::keep_alive(&socket, settings)?;
        let length = (greeting.len() as u16).to_le_bytes();
        _ = socket.write_all(&[&MAGIC[..], &[VERSION], &length, &greeting].concat(), &[]).await;
        let mut answer = [0; 6];
        let foreign = "it is no listener of this version of rucx, such as a stock UCX one";
        socket
            .read_exact(&mut answer)
            .await
            .map_err(|error| Error::os(format_args!("the server has gone, or {foreign}"), error))?;
        if answer == *verdict(Status::OK) {
            Ok(Connection::ready(socket, 0))
        } else if answer == *verdict(Status::INPROGRESS) {
            // The other connection reaches the worker at any moment, which then drops this task.
            service::sleep(settings.connect_timeout).await;
            Err(Status::CONNECTION_RESET.because("the server's local connection never came"))
        } else if answer == *verdict(Status::REJECTED) {
            Err(Status::REJECTED.because("the server rejected the connection"))
        } else {
            if handshake::refusal(Status::EXCEEDS_LIMIT).starts_with(&answer) {
                handshake::accepted(answer[5])?;
            }
            Err(Status::UNREACHABLE.because(foreign))
        }
    }
}
