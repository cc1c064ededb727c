//! The closed sets of interfaces and endpoints. Matching on them keeps dispatch static.

use std::{cell::Cell, rc::Rc};

use ucs::{
    Result, Room,
    tally::{BOUNDS, Tally},
};

use crate::{
    Caps, Ep, Gather, Iface, Part, Rails, Sent, ShortAccess,
    registry::{self, AnyEp, Ifaces, Resource, on_ep},
    zcopy::Way,
};

/// Code that is run on each of a worker's interfaces, and is compiled for each.
pub trait Visitor {
    /// The visitor may let go of them between two calls.
    fn ifaces(&mut self) -> &mut Ifaces;

    /// `select` finds the interface.
    fn visit<I: Iface>(&mut self, select: impl Fn(&mut Ifaces) -> &mut I + Copy);
}

/// Defines [`Ifaces`], [`Connection`](crate::Connection) and [`AnyEp`] from the registry's list.
macro_rules! transports {
    ($($(#[$only:meta])? $field:ident $variant:ident: $iface:ty,)*) => {
        /// A new connection on its way from the service thread to its worker.
        pub enum Connection {
            $($(#[$only])? $variant(<$iface as Iface>::Connection),)*
        }

        pub(crate) enum AnyEp {
            $($(#[$only])? $variant(<$iface as Iface>::Ep),)*
        }

        macro_rules! on_ep {
            ($any:expr, $ep:ident => $call:expr) => {
                match $any {
                    $($(#[$only])? AnyEp::$variant($ep) => $call,)*
                }
            };
        }
        pub(crate) use on_ep;

        /// Numbers the interfaces, each of which has a bit of `in_use`.
        enum Position {
            $($(#[$only])? $variant,)*
        }

        /// All interfaces of one worker.
        pub struct Ifaces {
            /// The open transports that can connect, fastest first.
            pub ports: Vec<Arc<dyn Port>>,
            /// A bit for each interface that may have peers.
            in_use: u32,
            $($(#[$only])? pub(crate) $field: $iface,)*
            pub(crate) worker: Arc<Worker>,
        }

        /// Those that have an interface, in the order in which a peer is tried.
        pub fn transports() -> impl Iterator<Item = &'static Tl> {
            [$($(#[$only])? <$iface>::TLS,)*].into_iter().flatten().copied()
        }

        impl Ifaces {
            pub fn new(worker: &Arc<Worker>) -> Result<Self> {
                Ok(Self {
                    ports: Vec::new(),
                    in_use: 0,
                    $($(#[$only])? $field: Iface::new(worker)?,)*
                    worker: worker.clone(),
                })
            }

            /// Starts polling a connection, whose events will carry `cookie`.
            pub fn attach(&mut self, connection: Connection, cookie: u64) -> Result<Rc<Lane>> {
                match connection {
                    $($(#[$only])? Connection::$variant(connection) => {
                        self.in_use |= 1 << Position::$variant as u8;
                        self.$field.attach(connection, cookie).map(AnyEp::$variant).map(Lane::new)
                    })*
                }
            }

            /// Visits those that may have an event, fastest first.
            #[inline(always)]
            pub fn each_due(visitor: &mut impl Visitor) {
                $($(#[$only])? {
                    let (ifaces, bit) = (visitor.ifaces(), 1 << Position::$variant as u8);
                    if ifaces.in_use < bit {
                        return;
                    }
                    if ifaces.in_use & bit != 0 && ifaces.$field.is_due(ifaces.in_use & (bit - 1) == 0) {
                        visitor.visit(|ifaces| &mut ifaces.$field);
                    }
                })*
            }

            /// Whether the first transport, which is shared memory, has all peers.
            #[inline(always)]
            pub fn is_local(&self) -> bool {
                self.in_use <= 1
            }

            #[inline(always)]
            pub fn busy_neighbours(&self) -> usize {
                [$($(#[$only])? self.$field.busy_neighbours(),)*].iter().sum()
            }

            pub fn has_news(&self) -> bool {
                [$($(#[$only])? self.$field.has_news(),)*].contains(&true)
            }

            #[inline(always)]
            pub fn end_round(&mut self) {
                $($(#[$only])? self.$field.end_round();)*
            }

            pub fn reap(&mut self) {
                self.in_use = 0;
                $($(#[$only])? {
                    self.$field.reap();
                    self.in_use |= u32::from(self.$field.has_peers()) << Position::$variant as u8;
                })*
            }

            pub fn arm(&mut self) -> bool {
                let mut is_armed = true;
                $($(#[$only])? { is_armed = is_armed && self.$field.arm(); })*
                is_armed
            }

            pub fn with_event_fds(&self, with: &mut dyn FnMut(std::os::fd::BorrowedFd<'_>)) {
                $($(#[$only])? self.$field.with_event_fd(with);)*
            }

            pub fn rest(&mut self, watch: &mut dyn FnMut(std::os::fd::BorrowedFd<'_>, bool)) {
                $($(#[$only])? self.$field.rest(watch);)*
            }

            pub fn unacknowledged(&self) -> Vec<u64> {
                [$($(#[$only])? self.$field.unacknowledged(),)*].concat()
            }

            pub fn return_lent_memory(&mut self) {
                $($(#[$only])? self.$field.return_lent_memory();)*
            }
        }
    };
}
pub(crate) use transports;

/// The sending side of a connection of any transport. It closes when its last holder lets go.
pub struct Lane {
    pub(crate) ep: AnyEp,
    /// What [`Self::open`] has set, for the first class of the tally and for all. One comparison so
    /// both admits a short message and finds its class.
    open_below: Cell<(usize, usize)>,
    /// What its holders have sent.
    pub tally: Tally,
    pub caps: Caps,
}

impl Lane {
    pub(crate) fn new(ep: AnyEp) -> Rc<Self> {
        let caps = on_ep!(&ep, ep => ep.caps());
        Rc::new(Self { caps, open_below: Cell::default(), tally: Tally::default(), ep })
    }

    /// Its owner lets other holders send payloads shorter than `below`, which is zero while something
    /// waits to go first.
    #[inline(always)]
    pub fn open(&self, below: usize) {
        self.open_below.set((below.min(BOUNDS[0] + 1), below));
    }

    /// Counts a payload if the lane is open to it, and with `SHORT` only one of the first class.
    #[inline(always)]
    pub fn admit<const SHORT: bool>(&self, length: usize) -> bool {
        if length < self.open_below.get().0 {
            self.tally.count::<true>(length);
        } else if !SHORT && length < self.open_below.get().1 {
            self.tally.count_long(length);
        } else {
            return false;
        }
        true
    }

    /// The name of each of its transports, with that of its device among `resources`.
    pub fn describe<'a>(&self, resources: &'a [Resource]) -> Vec<(&'static str, &'a str)> {
        let name =
            |(tl, uses): Part<'_>| (tl.name, registry::device_name(resources, tl.name, uses));
        self.parts().into_iter().map(name).collect()
    }
}

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        $(#[inline(always)]
        fn $name(&self, $($argument: $type),*) $(-> $result)? {
            on_ep!(&self.ep, ep => ep.$name($($argument),*))
        })*
    };
}

impl Ep for Lane {
    forward! {
        caps() -> Caps;
        parts() -> Vec<Part<'_>>;
        way() -> Way<'_>;
        send_inline(id: u8, parts: [&[u8]; 3]) -> Option<bool>;
        notify();
        write_short(access: ShortAccess<'_>, bytes: &[u8], on_taken: impl FnOnce()) -> bool;
        read_short(access: ShortAccess<'_>, length: usize, on_taken: impl FnOnce()) -> bool;
        send(id: u8, header: &[u8], payload: &mut impl Gather) -> Sent;
        reserve_burst(length: usize) -> bool;
        refuse_bursts(refuses: bool);
        is_mid_message() -> bool;
        flush() -> bool;
        make_room(is_closing: bool) -> bool;
        arm() -> bool;
        watch() -> Result<()>;
        pause(paused: bool);
        sent() -> u64;
        acknowledged() -> u64;
        is_left_with_kernel() -> bool;
        mark_dispensable();
        is_read() -> bool;
        traffic() -> Option<u32>;
        has_left_unread(matters: fn(u8) -> bool) -> bool;
        hold_unhandled(holds: bool);
        signal();
        rouse();
        answer_time() -> std::time::Duration;
        rails() -> Option<Rails>;
        note_endpoint(number: u32, peer_errors: bool);
        become_rail();
        hang_up();
    }

    /// Each arm makes its own list, which so stays in registers where the call is inlined.
    #[inline(always)]
    fn send_short(&self, id: u8, [header, prefix, payload]: [&[u8]; 3]) -> bool {
        on_ep!(&self.ep, ep => ep.send_short(id, [header, prefix, payload]))
    }

    #[inline(always)]
    fn send_packed<E>(
        &self,
        id: u8,
        header: &[u8],
        lengths: (usize, usize),
        pack: impl FnOnce(Room<'_>) -> Result<usize, E>,
    ) -> Option<Result<usize, E>> {
        // The lane is shut meanwhile, in case the user's function sends.
        let below = self.open_below.take();
        let sent = on_ep!(&self.ep, ep => ep.send_packed(id, header, lengths, pack));
        self.open_below.set(below);
        sent
    }
}
