//! What a worker's connections through one port share, made at the first of them.

use std::sync::{
    Arc, Mutex, OnceLock,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use ucs::{Result, os::service::lock};

use super::{Remote, SEGMENT};
use crate::ib::{BaseIface, IbIface, Path, Pool, Qp, Srq, sys};

/// The most unconfirmed requests on one port. Each may complete, since a pair that fails reports
/// even those that were not signalled.
const REQUESTS: u32 = 8192;

/// A shared receive queue, with all its buffers posted.
pub(super) struct Rx {
    pub srq: Arc<Srq>,
    pub pool: Pool,
}

/// Makes the receive queue of a variant of RC, with this many buffers.
type InitRx = fn(&IbIface, u32) -> Result<Rx>;

pub(super) struct RcIface {
    pub ib: IbIface,
    /// The completion queue has room for every receive and this many sends.
    pub requests: u32,
    pub rx_length: u32,
    pub tx_length: u32,
    init_rx: InitRx,
    /// The numbers of the queue pairs that are on their way to the worker.
    pub unattached: Mutex<Vec<u32>>,
    /// Stopped pairs that never got there. Only the worker can save the buffers that they have used.
    pub orphans: Mutex<Vec<Qp>>,
}

impl RcIface {
    fn new(base: BaseIface, path: Arc<Path>, init_rx: InitRx) -> Result<Self> {
        let (limits, settings) = (&path.port.domain.context.limits, &base.worker.settings.rdma);
        let half = limits.max_cqe as u32 / 2;
        let rx_length = settings.rx_queue_len.min(limits.max_srq_wr as u32).min(half);
        let tx_length = settings.tx_queue_len.min(limits.max_qp_wr as u32);
        let requests = REQUESTS.min(half);
        let ib = IbIface::new(base, path, rx_length + requests)?;
        Ok(Self {
            ib,
            requests,
            rx_length,
            tx_length,
            init_rx,
            unattached: Mutex::default(),
            orphans: Mutex::default(),
        })
    }

    /// The segments that one peer may have on their way here. No peer so fills the queue alone.
    pub fn window(&self) -> u32 {
        self.rx_length / 2
    }
}

/// What a port needs in order to carry messages. One that is only a further rail does without.
pub(super) struct Buffers {
    pub rx: Rx,
    pub tx: Pool,
    /// A word that peers read: to see that we live, that their writes have arrived, and that we have
    /// taken back nothing that we offered.
    beacon: Pool,
}

impl Buffers {
    pub fn beacon(&self) -> Remote {
        Remote { address: self.beacon.at(0) as u64, rkey: self.beacon.rkey().into() }
    }

    fn word(&self) -> &AtomicU64 {
        // SAFETY: the buffer is aligned, lives as long as `self`, and is only used like this.
        unsafe { AtomicU64::from_ptr(self.beacon.at(0).cast()) }
    }

    pub fn epoch(&self) -> u64 {
        u64::from_le(self.word().load(SeqCst))
    }

    pub fn next_epoch(&self) {
        self.word().store((self.epoch() + 1).to_le(), SeqCst);
    }
}

pub(super) struct RcVerbsIface {
    pub rc: RcIface,
    buffers: OnceLock<Buffers>,
    making: Mutex<()>,
}

impl RcVerbsIface {
    pub fn new(base: BaseIface, path: Arc<Path>) -> Result<Self> {
        let rc = RcIface::new(base, path, Self::init_rx)?;
        Ok(Self { rc, buffers: OnceLock::new(), making: Mutex::default() })
    }

    fn init_rx(ib: &IbIface, length: u32) -> Result<Rx> {
        let context = &ib.domain().context;
        let (srq, pool) = (Srq::new(context, length)?, Pool::new(ib.domain(), length, SEGMENT)?);
        let all: Vec<_> = (0..length).collect();
        // SAFETY: the pool is dropped after the queue.
        pool.post(&all, |chain| unsafe { srq.post_recv(chain) })
            .map_err(|error| context.failure("posting receives", error))?;
        Ok(Rx { srq, pool })
    }

    /// Receives are posted from here on, so a peer's sends and all behind them go through while
    /// this worker is busy elsewhere.
    pub fn make_buffers(&self) -> Result<&Buffers> {
        let (_making, rc) = (lock(&self.making), &self.rc);
        if let Some(buffers) = self.buffers.get() {
            return Ok(buffers);
        }
        let domain = rc.ib.domain();
        let buffers = Buffers {
            rx: (rc.init_rx)(&rc.ib, rc.rx_length)?,
            tx: Pool::new(domain, (2 * rc.tx_length).min(rc.rx_length), SEGMENT)?,
            beacon: Pool::with_access(
                domain,
                1,
                8,
                sys::ACCESS_REMOTE_READ | sys::ACCESS_LOCAL_WRITE,
            )?,
        };
        Ok(self.buffers.get_or_init(|| buffers))
    }

    #[inline(always)]
    pub fn buffers(&self) -> &Buffers {
        self.buffers.get().expect("the port carries messages")
    }
}
