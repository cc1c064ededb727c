//! Wire-up between a client and a server of which one runs UCX.
//!
//! They exchange cards on the socket that the client has made to the listener. From then on that
//! socket only tells, by its end, that an endpoint is closed. Frames go on sockets of their own, the
//! lanes, each of which is dialed by the side with the lower address.

use std::{
    future::poll_fn,
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::Arc,
    task::Poll,
};

use rustix::{
    event::epoll::EventFlags,
    io::Errno,
    net::{RecvFlags, recv},
};
use ucs::{
    Error, Result, Status,
    os::{
        Socket, host,
        service::{self, Task},
    },
    wire::digest,
};

use super::{
    address::{Address, Device, Entry, Lane},
    answers::pong,
    entrance::{self, MAX_LANES, Ticket},
    frame::{Frame, PREFIX},
    iface::Arrival,
    pairing::endpoint_id,
    setup::{Card, Opening, Wireup, step},
};
use crate::{Connection, Worker, acceptor, tcp};

/// Each message on the listener's socket starts with a length of 8 bytes, a status, and 7 unused bytes.
pub(crate) const HEADER: usize = 16;
const MAX_CARD: usize = 4096;
const MAX_WIREUP: usize = 64 << 10;
/// Lower than any port of UCX's, which therefore waits to be dialed if the IP addresses are equal.
const NO_PORT: u16 = 1;

/// What a client tells a server of UCX's.
#[derive(Clone, Copy, Default)]
pub struct Introduction {
    pub peer_errors: bool,
    pub client_id: Option<u64>,
}

pub(crate) fn header(length: usize, status: Status) -> [u8; HEADER] {
    (length as u128 | u128::from(status.0 as u8) << 64).to_le_bytes()
}

fn gone(error: Errno) -> Error {
    Error::os("setting up the connection with UCX", error)
}

fn unintelligible() -> Error {
    Status::UNREACHABLE.because(crate::cm::FOREIGN)
}

/// The card that follows `header`.
async fn read_card(socket: &Socket, header: [u8; HEADER]) -> Result<Card> {
    let (length, status) = (u128::from_le_bytes(header) as u64 as usize, Status(header[8] as i8));
    if (length, status) == (0, Status::REJECTED) {
        return Err(status.because("the server rejected the connection"));
    }
    (length <= MAX_CARD && status == Status::OK).then_some(()).ok_or_else(unintelligible)?;
    let mut body = vec![0; length];
    socket.read_exact(&mut body).await.map_err(gone)?;
    Card::decode(&body).ok_or_else(unintelligible)
}

/// The next wire-up message on a lane, which must be of one of these steps.
async fn expect(lane: &Socket, steps: &[u8]) -> Result<Wireup> {
    loop {
        let mut prefix = [0; PREFIX];
        lane.read_exact(&mut prefix).await.map_err(gone)?;
        let [kind, length @ ..] = prefix;
        let length = Some(u32::from_le_bytes(length) as usize).filter(|it| *it <= MAX_WIREUP);
        let mut body = vec![0; length.ok_or_else(unintelligible)?];
        lane.read_exact(&mut body).await.map_err(gone)?;
        match Frame::decode(kind, &body) {
            Some(Frame::Wireup(body)) => {
                let wireup = Wireup::decode(body).filter(|it| steps.contains(&it.step));
                return wireup.ok_or_else(unintelligible);
            }
            Some(Frame::Write { length: 0, number, .. }) => {
                write(lane, &pong(number).with(&[])).await?
            }
            Some(Frame::Keepalive) => {}
            _ => return Err(unintelligible()),
        }
        service::next_turn().await;
    }
}

async fn write(socket: &Socket, bytes: &[u8]) -> Result<()> {
    socket.write_all(bytes, &[]).await.map_err(gone)
}

/// The result of `work`, unless the peer ends the listener's socket first.
async fn while_open<T>(control: &Socket, work: impl Future<Output = Result<T>>) -> Result<T> {
    let peek = || recv(control, &mut [0], RecvFlags::PEEK);
    let (mut work, mut end) =
        (pin!(work), pin!(service::when_ready(control, EventFlags::IN, peek)));
    poll_fn(|context| match work.as_mut().poll(context) {
        Poll::Pending => end.as_mut().poll(context).map(|_| Err(gone(Errno::CONNRESET))),
        result => result,
    })
    .await
}

/// A lane, with the interface and the key of UCX's end, and whether that has dialed it.
struct Joined {
    socket: Socket,
    far: (SocketAddr, u64),
    is_accepted: bool,
}

/// This side of the wire-up.
pub(crate) struct Side {
    worker: Arc<Worker>,
    ip: IpAddr,
    peer_ip: IpAddr,
    /// The port to which UCX dials its lanes, once that may be needed, and the task of one that is not the worker's.
    listener: Option<(u16, Ticket, Option<Task>)>,
    /// Only the peer is told it, and each lane that it dials has to show it.
    key: u64,
    error_mode: u8,
    /// Whether UCX is to send its puts as writes, which is faster.
    claims_writes: bool,
    lanes: Vec<Joined>,
    /// The lanes that UCX has given up. It flushes them before it closes them.
    spares: Vec<Socket>,
}

impl Side {
    fn new([local, remote]: [SocketAddr; 2], error_mode: u8, worker: &Arc<Worker>) -> Result<Self> {
        Ok(Self {
            worker: worker.clone(),
            ip: local.ip().to_canonical(),
            peer_ip: remote.ip().to_canonical(),
            listener: None,
            key: host::random_u64()? | 1,
            error_mode,
            claims_writes: worker.settings.ucx_peers,
            lanes: Vec::new(),
            spares: Vec::new(),
        })
    }

    /// Unless UCX `is_likely`, the port is a passing one outside `UCX_TCP_PORT_RANGE`. A job that has no
    /// such peer so keeps no port open for one, and has all of the range for its workers.
    fn listen(&mut self, is_likely: bool) -> Result<()> {
        if self.listener.is_some() {
            return Ok(());
        }
        let (worker, settings) = (self.worker.clone(), &self.worker.settings);
        let (port, task) = match is_likely.then(|| worker.entrance.port_at(self.ip)).flatten() {
            Some(port) => (port?, None),
            None => {
                let ports = settings.tcp_port_range.clone().filter(|_| is_likely);
                let (socket, port) =
                    tcp::stream::listen_anywhere(self.ip.is_ipv6(), ports, settings)?;
                let admit = move |socket, pass| entrance::admit(worker.clone(), socket, pass);
                (port, Some(acceptor::serve(socket, admit)?))
            }
        };
        self.listener = Some((port, Ticket::new(&self.worker, self.key), task));
        Ok(())
    }

    fn port(&self) -> u16 {
        self.listener.as_ref().map_or(NO_PORT, |(port, ..)| *port)
    }

    fn address(&self, device: Device, lanes: impl IntoIterator<Item = u8>) -> Address {
        let lanes = lanes.into_iter().map(|number| Lane { number, key: self.key }).collect();
        let entries = vec![Entry { device, port: self.port(), lanes, megabits: 10_000 }];
        Address { entries, claims_writes: self.claims_writes, ..Address::default() }
    }

    /// Lane 0 is the listener's socket.
    fn card(&self, client_id: Option<u64>) -> Vec<u8> {
        let address = Address { client_id, ..self.address(Device::Implied, [1]) };
        Card {
            endpoint: endpoint_id(0),
            error_mode: self.error_mode,
            is_first_version: true,
            is_numbered: true,
            address,
        }
        .encode()
    }

    /// From the second round on, the address names its device.
    fn wireup(&mut self, step: u8, to: u64, lanes: impl IntoIterator<Item = u8>) -> Vec<u8> {
        let device = Device::own(self.ip);
        self.ip = device.ip().unwrap_or(self.ip);
        let mut address =
            Address { uuid: Some(digest(&self.key.to_le_bytes())), ..Address::default() };
        if step != step::ACKNOWLEDGEMENT {
            address = Address { uuid: address.uuid, ..self.address(device, lanes) };
        }
        let (error_mode, from) = (self.error_mode, endpoint_id(0));
        Wireup { step, error_mode, number: u16::MAX, from, to, address }.encode()
    }

    /// Connects the first `most` lanes in the peer's address, keeping those that are connected already.
    async fn join(&mut self, address: &Address, most: usize) -> Result<()> {
        let mut old = std::mem::take(&mut self.lanes);
        let ends =
            address.entries.iter().flat_map(|entry| entry.lanes.iter().map(move |it| (entry, it)));
        let ends: Vec<_> =
            ends.map(|(entry, it)| (entry.socket(self.peer_ip), it.key)).take(most).collect();
        for far in ends {
            // An end of UCX's that has dialed goes by the key of the end that it dialed.
            let is_same = |it: &Joined| {
                it.far.0.port() == far.0.port()
                    && (far.1 == it.far.1 || it.is_accepted && far.1 == self.key)
            };
            let lane = match old.iter().position(is_same) {
                Some(index) => old.remove(index),
                None => self.connect(far).await?,
            };
            self.lanes.push(lane);
        }
        self.spares.extend(old.into_iter().map(|it| it.socket));
        (!self.lanes.is_empty()).then_some(()).ok_or_else(|| {
            Status::UNREACHABLE.because("the UCX peer offers no TCP lane (see UCX_TLS there)")
        })
    }

    async fn connect(&self, (far, key): (SocketAddr, u64)) -> Result<Joined> {
        let interface = SocketAddr::new(self.ip, self.port());
        if let Some((_, ticket, _)) = self.listener.as_ref().filter(|_| interface > far) {
            return Ok(Joined {
                socket: ticket.next_lane().await,
                far: (far, key),
                is_accepted: true,
            });
        }
        let settings = &self.worker.settings;
        let socket = tcp::stream::socket(far, settings)?;
        tcp::stream::connect(&socket, far, settings.connect_timeout).await?;
        write(&socket, &Opening { is_lane: true, name: key, interface }.encode()).await?;
        Ok(Joined { socket, far: (far, key), is_accepted: false })
    }

    fn finish(self, control: Socket, endpoint: u64) -> Connection {
        let ready = tcp::Connection::taken_over;
        Connection::Ucx(Box::new(Arrival::Met {
            control: ready(control),
            lanes: self.lanes.into_iter().map(|it| ready(it.socket)).collect(),
            spares: self.spares.into_iter().map(ready).collect(),
            endpoint,
        }))
    }

    /// A client's side, and its card. Which library the server runs is not known yet.
    pub fn of_client(
        sockets: [SocketAddr; 2],
        introduction: Introduction,
        worker: &Arc<Worker>,
    ) -> Result<(Self, Vec<u8>)> {
        let mut side = Self::new(sockets, introduction.peer_errors.into(), worker)?;
        if side.ip > side.peer_ip
            && let Err(error) = side.listen(worker.settings.ucx_peers)
        {
            ucs::diag!("a server of UCX's could not answer: {error}");
        }
        let card = side.card(introduction.client_id);
        Ok((side, card))
    }

    /// The rest of a client's wire-up, once the server's answer has begun with `answer`.
    pub async fn follow(mut self, control: Socket, answer: [u8; HEADER]) -> Result<Connection> {
        let card = read_card(&control, answer).await?;
        let to = card.endpoint;
        let steps = async {
            self.join(&card.address, 1).await?;
            write(&control, &header(0, Status::OK)).await?;
            if !card.chooses_again(&self.worker.settings) {
                return Ok(());
            }
            let offer = expect(&self.lanes[0].socket, &[step::OFFER]).await?;
            let would_dial = |it: &Entry| matches!(it.device, Device::Ip(ip) if ip < self.ip);
            if !self.ip.is_loopback() && offer.address.entries.iter().any(would_dial) {
                self.listen(true)?;
            }
            let request = self.wireup(step::REQUEST, to, [1]);
            write(&self.lanes[0].socket, &request).await?;
            let reply =
                expect(&self.lanes[0].socket, &[step::REPLY, step::REPLY_ON_NEW_LANE]).await?;
            self.join(&reply.address, 1).await?;
            let acknowledgement = self.wireup(step::ACKNOWLEDGEMENT, to, []);
            write(&self.lanes[0].socket, &acknowledgement).await
        };
        while_open(&control, steps).await?;
        Ok(self.finish(control, to))
    }
}

/// A client of UCX's that waits for the server's answer. Dropping it rejects the client.
pub(crate) struct Request {
    control: Option<Socket>,
    card: Card,
    worker: Arc<Worker>,
}

impl Request {
    pub async fn read(socket: Socket, header: [u8; HEADER], worker: Arc<Worker>) -> Option<Self> {
        let card = read_card(&socket, header).await.ok()?;
        Some(Self { control: Some(socket), card, worker })
    }

    pub fn client_id(&self) -> Option<u64> {
        self.card.address.client_id
    }

    pub async fn accept(mut self, sockets: [SocketAddr; 2]) -> Result<Connection> {
        let mut side = Side::new(sockets, self.card.error_mode, &self.worker)?;
        // A client on UCX 1.13 begins large sends before it has the server's address, and aborts if that
        // leaves it no lane for writes.
        side.claims_writes |= self.card.may_be_old();
        side.listen(true)?;
        let (control, card) =
            (self.control.take().expect("a request is answered once"), &self.card);
        let own = side.card(None);
        write(&control, &[&header(own.len(), Status::OK)[..], &own].concat()).await?;
        control.read_exact(&mut [0; HEADER]).await.map_err(gone)?;
        let steps = async {
            side.join(&card.address, 1).await?;
            if !card.chooses_again(&side.worker.settings) {
                return Ok(());
            }
            let offer = side.wireup(step::OFFER, card.endpoint, []);
            write(&side.lanes[0].socket, &offer).await?;
            let Wireup { address, .. } = expect(&side.lanes[0].socket, &[step::REQUEST]).await?;
            let lanes = address.entries.iter().flat_map(|it| &it.lanes).map(|it| it.number);
            let reply = side.wireup(step::REPLY, card.endpoint, lanes.take(MAX_LANES));
            write(&side.lanes[0].socket, &reply).await?;
            side.join(&address, MAX_LANES).await
        };
        while_open(&control, steps).await?;
        Ok(side.finish(control, card.endpoint))
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if let Some(control) = &self.control {
            _ = control.try_write(&header(0, Status::REJECTED), &[]);
        }
    }
}
