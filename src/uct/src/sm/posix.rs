//! The `posix` transport: rings in a memfd that is passed over a Unix socket.
//!
//! After the handshake's proofs each side sends an [`Introduction`] with its bell's file and, if
//! it may sleep, its waker. The acceptor makes the segment and sends that too. [`sysv`] differs
//! only in that segment.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, Mutex},
};

use ucs::{
    Error, Result, Status,
    os::{
        Socket, Waker, host,
        service::{BoxFuture, lock},
    },
};

use super::{
    Connection,
    bell::Bell,
    iface::Inbox,
    local::{self, Caller, Listener},
    remote::Remote,
    segment::Segment,
    sysv,
};
use crate::{
    Ifaces, Notice, Peer, Port, Purpose, Worker, handshake,
    registry::{self, Device, Tl},
};

/// The socket at which a worker listens for `posix` and `sysv` alike.
pub(super) type Door = Arc<Mutex<Option<Listener>>>;

struct PosixPort {
    tl: &'static Tl,
    /// Whether it is `sysv` beside `posix`.
    is_second: bool,
    worker: Arc<Worker>,
    inbox: Arc<Inbox>,
    listener: Door,
}

pub(crate) fn open(ifaces: &mut Ifaces, _: &[Device]) -> Result<()> {
    open_as(ifaces, &registry::POSIX)
}

pub(super) fn open_as(ifaces: &mut Ifaces, tl: &'static Tl) -> Result<()> {
    let port = PosixPort {
        tl,
        is_second: ifaces.sm.door.is_some(),
        worker: ifaces.worker.clone(),
        inbox: ifaces.sm.inbox.clone(),
        listener: ifaces.sm.door.get_or_insert_default().clone(),
    };
    ifaces.ports.push(Arc::new(port));
    Ok(())
}

/// The number of the bit to ring, and the NUMA node on which the rings are polled.
#[derive(Clone, Copy)]
struct Introduction([u8; 3]);

impl Introduction {
    fn of(inbox: &Inbox) -> (Self, Vec<BorrowedFd<'_>>) {
        let [low, high] = (inbox.numa_node as u16).to_le_bytes();
        let waker = inbox.bell.waker.as_deref().map(AsFd::as_fd);
        (
            Self([inbox.next_bit(), low, high]),
            [inbox.file.as_fd()].into_iter().chain(waker).collect(),
        )
    }

    fn bit(self) -> u64 {
        1 << (u32::from(self.0[0]) % u64::BITS)
    }

    fn numa_node(self) -> u32 {
        u16::from_le_bytes([self.0[1], self.0[2]]).into()
    }
}

fn missing_file() -> Error {
    Status::SHMEM_SEGMENT.because("the peer sent no shared memory")
}

fn open_bell(files: Vec<OwnedFd>) -> Result<Arc<Bell>> {
    let mut files = files.into_iter();
    let file = files.next().ok_or_else(missing_file)?;
    let waker = files.next().map(Waker::from_peer).transpose()?;
    Bell::open(&file, waker.map(Arc::new)).map(Arc::new)
}

async fn greet(
    worker: Arc<Worker>,
    inbox: Arc<Inbox>,
    Caller { socket, hello, pid }: Caller,
) -> Option<()> {
    let prepare = async |socket: &Socket| {
        let broken = |error| Error::os("meeting a local peer", error);
        let (mut theirs, mut namespace) = (Introduction([0; _]), [0; 8]);
        let bell = open_bell(socket.read_exact(&mut theirs.0).await.map_err(broken)?)?;
        if theirs.0[0] & sysv::WANTED == 0 {
            let (segment, file) = Segment::create(theirs.numa_node(), inbox.numa_node)?;
            return Ok((theirs, bell, segment, Some(file), None));
        }
        socket.read_exact(&mut namespace).await.map_err(broken)?;
        if namespace != sysv::namespace() {
            return Err(Status::SHMEM_SEGMENT.because("sysv cannot leave an IPC namespace"));
        }
        let (segment, id) = Segment::create_system_v(theirs.numa_node(), inbox.numa_node)?;
        Ok((theirs, bell, segment, None, Some(id)))
    };
    let (theirs, peer_bell, segment, file, id) = match prepare(&socket).await {
        Ok(prepared) => prepared,
        Err(error) => return handshake::conclude(&socket, false, Err(error)).await,
    };
    let (ours, mut files) = Introduction::of(&inbox);
    files.extend(file.as_ref().map(AsFd::as_fd));
    let part: Vec<_> =
        ours.0.into_iter().chain(id.into_iter().flat_map(i32::to_le_bytes)).collect();
    handshake::conclude(&socket, worker.is_crossing(&hello), Ok((&part, &files))).await?;
    let connection = crate::Connection::Sm(Connection {
        segment,
        sides: (1, 0),
        bit: ours.bit(),
        peer_bell,
        peer_bit: theirs.bit(),
        socket: Some(socket),
        remote: Remote::of(pid),
    });
    worker.post(Notice::Accepted { peer: hello.peer, purpose: hello.purpose, connection });
    Some(())
}

impl PosixPort {
    async fn try_dial(&self, peer: &Peer, purpose: Purpose) -> Result<crate::Connection> {
        let directories = &self.worker.settings.shm_dirs;
        let (verified, pid) =
            local::dial(peer.identity, self.worker.identity.id, purpose, directories).await?;
        let (ours, files) = Introduction::of(&self.inbox);
        let (theirs, files, segment) = if self.tl.id == registry::SYSV.id {
            let [bit, low, high] = ours.0;
            let part = [&[bit | sysv::WANTED, low, high][..], &sysv::namespace()].concat();
            let ([bit, low, high, id @ ..], files) = verified.commit::<7>(&part, &files).await?;
            ([bit, low, high], files, Segment::open_system_v(i32::from_le_bytes(id), pid)?)
        } else {
            let (theirs, mut files) = verified.commit(&ours.0, &files).await?;
            let segment = Segment::open(&files.pop().ok_or_else(missing_file)?)?;
            (theirs, files, segment)
        };
        Ok(crate::Connection::Sm(Connection {
            segment,
            sides: (0, 1),
            bit: ours.bit(),
            peer_bell: open_bell(files)?,
            peer_bit: Introduction(theirs).bit(),
            socket: Some(verified.socket),
            remote: Remote::of(pid),
        }))
    }
}

impl Port for PosixPort {
    fn tl(&self) -> &'static Tl {
        self.tl
    }

    /// The worker's identity is all that a peer needs.
    fn address(&self) -> Result<Vec<u8>> {
        let mut listener = lock(&self.listener);
        if listener.is_none() {
            let (worker, inbox) = (self.worker.clone(), self.inbox.clone());
            let greet = move |caller| greet(worker.clone(), inbox.clone(), caller);
            *listener =
                Some(Listener::open(self.worker.identity, &self.worker.settings.shm_dirs, greet)?);
        }
        Ok(Vec::new())
    }

    fn check(&self, peer: &Peer) -> Result<()> {
        if !host::may_be_local(peer.machine) {
            return Err(Status::UNREACHABLE.because("the peer is on another machine"));
        }
        if self.is_second && peer.port(&registry::POSIX).is_ok() {
            return Err(Status::UNREACHABLE.because("it reaches no further than posix"));
        }
        peer.port(self.tl()).map(drop)
    }

    fn dial(
        self: Arc<Self>,
        peer: Arc<Peer>,
        purpose: Purpose,
    ) -> BoxFuture<Result<crate::Connection>> {
        Box::pin(async move { handshake::persist(|| self.try_dial(&peer, purpose)).await })
    }
}
