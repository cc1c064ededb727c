//! The messages that two workers exchange: an id, a header of little-endian words, a payload.
//!
//! `op` names an operation of the side that began it, and comes back in the answer. To the
//! transports a message is only bytes, but for the one that [translates](crate::interop) it for UCX.

use ucs::wire::Reader;

use crate::zcopy::Descriptor;

const MAX_WORDS: usize = 7;

/// An encoded header.
pub struct Header {
    pub id: u8,
    length: usize,
    words: [[u8; 8]; MAX_WORDS],
}

impl Header {
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        self.words[..self.length].as_flattened()
    }
}

macro_rules! messages {
    ($($(#[$doc:meta])* $id:literal $name:ident { $($field:ident),* })*) => {
        /// The id of each message.
        #[allow(dead_code, non_upper_case_globals)]
        pub mod id {
            $(pub const $name: u8 = $id;)*
        }

        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Message {
            $($(#[$doc])* $name { $($field: u64),* },)*
        }

        impl Message {
            #[inline(always)]
            pub fn encode(self) -> Header {
                let mut header = Header { id: 0, length: 0, words: [[0; 8]; MAX_WORDS] };
                match self {
                    $(Self::$name { $($field),* } => {
                        header.id = $id;
                        $(header.words[header.length] = $field.to_le_bytes(); header.length += 1;)*
                    })*
                }
                header
            }

            /// The message and what `bytes` hold of its payload.
            #[inline(always)]
            pub fn decode(id: u8, bytes: &[u8]) -> Option<(Self, &[u8])> {
                let mut reader = Reader(bytes);
                let message = match id {
                    $($id => Self::$name { $($field: reader.u64()?),* },)*
                    _ => return None,
                };
                Some((message, reader.0))
            }
        }
    };
}

/// In place of an `op` that wants no answer.
pub const NONE: u64 = u64::MAX;
/// In the `length` of an RTS: the sender's program may take the send for an eager one, and make no
/// further call for it.
pub const BUFFERED: u64 = 1 << 63;
/// The pieces are to be small and in order.
pub const PACKED: u64 = 1;
/// The receiver cannot copy from the sender's memory, now or later.
pub const DENIED: u64 = 2;
/// The receiver has copied the bytes by GPU IPC, and asks only whether they were still the message's.
pub const COPIED: u64 = 4;
/// If no receive has matched the message, none will.
pub const CANCEL: u64 = 1;
/// The bytes are no longer to be had, so a receive that matches the message fails.
pub const ABANDON: u64 = 2;

messages! {
    /// An eager tagged message.
    0 Tag { tag }
    /// The same, answered by `Ats` when it is matched.
    1 TagSync { tag, op }
    /// Ready to send: announces a tagged message. The last four words are a [`Descriptor`].
    2 TagRts { tag, op, length, address, handle, keys, more_keys }
    /// An eager active message; the payload is the user's header, then the data.
    3 Active { envelope }
    /// Announces an active message; the payload is the user's header.
    4 ActiveRts { envelope, op, length, address, handle, keys, more_keys }
    /// Bytes for the stream of an endpoint.
    5 Stream { endpoint }
    /// The receiver is copying an announced message to `address`, and the sender may join in.
    6 Help { op, address }
    /// Ready to receive: the receiver wants an announced message as `Data` for its operation `sink`.
    /// `how` has [`PACKED`], [`DENIED`] and [`COPIED`], which is answered by `Filled`. Any payload is
    /// the handle of the receiver's GPU buffer, to which the sender may copy instead, and say the same.
    7 Rtr { op, sink, how }
    8 Data { sink, offset }
    /// Acknowledgement to the sender: ends an operation of any kind. `value` is what an atomic fetched.
    9 Ats { op, status, value }
    /// The sender no longer wants an announced or synchronous message delivered. `how` has
    /// [`CANCEL`] and [`ABANDON`].
    10 Revoke { op, how }
    11 Put { region, address }
    /// Answered by `Data`, or by `Ats` with an error.
    12 Get { region, address, length, op }
    13 Atomic { region, address, kind, operand, swap, op }
    /// Answered by `Ats`, with the first error of the puts before it, once all accesses before
    /// it have been answered.
    14 Flush { op }
    /// The target has carried out this many of the link's puts and atomics that want no answer.
    /// `status` is the first error since the last report.
    15 Applied { writes, status }
    /// The sender is in peer error mode, and the receiver should start keepalive too.
    16 Watch {}
    /// The one endpoint of a client's or server's link has been closed.
    17 Close {}
    /// The sender has no use for the link at present, which it says for the `number`-th time, and
    /// has read the receiver's first `heard`. With `last`, it will start no more endpoints on it.
    18 Bye { number, heard, last }
    /// The sender's worker is being destroyed, so the link's end that follows is no accident.
    19 Leave {}
    /// The payload is that of the announced message `op`. If the send `is_complete`, `Ats` need not
    /// wait for a receive.
    20 Detached { op, is_complete }
    /// The same where the payload has been passed as a spill.
    21 Spilled { op }
    /// Answered by `Ats`. With `announced`, that waits until the receiver has all announced messages
    /// that have met their receives, and if that takes time `Fetching` comes first.
    22 Confirm { op, announced }
    23 Fetching { op }
    /// The payload is the handle of the GPU memory of the message `op`, whose RTS follows.
    24 Export { op }
    25 Filled { sink, status }
    /// The accesses that follow must not take effect before the handlers of earlier messages have run.
    26 Fence {}
    /// The sender of this can open no GPU memory of its peer's, unless by a fabric handle.
    27 Decline {}
    /// GPU memory that was exported has been freed, and is to be closed.
    28 Freed { address, id }
    /// The sender needs the link's seat for a busier peer, and has taken its endpoints off. The
    /// receiver should too, if it has no use for them at present.
    29 Vacate {}
    /// The payload has a word for each piece in which the data of the next eager message was packed.
    /// A worker unpacks whole messages and ignores it, but UCX unpacks each frame.
    30 Pieces {}
}

impl Message {
    /// Whether it changes the target's memory and has no answer of its own.
    #[inline(always)]
    pub fn is_write(&self) -> bool {
        matches!(self, Self::Put { .. } | Self::Atomic { op: NONE, .. })
    }

    /// The RTS of a tagged message, or else of an active one, with its tag or envelope as `name`.
    #[inline(always)]
    pub fn rts(is_tag: bool, [name, op, length]: [u64; 3], descriptor: Descriptor) -> Self {
        let Descriptor { address, handle, keys: [keys, more_keys] } = descriptor;
        match is_tag {
            true => Self::TagRts { tag: name, op, length, address, handle, keys, more_keys },
            false => {
                Self::ActiveRts { envelope: name, op, length, address, handle, keys, more_keys }
            }
        }
    }

    /// The reverse.
    #[inline(always)]
    pub fn as_rts(self) -> Option<(bool, [u64; 3], Descriptor)> {
        let (Self::TagRts { tag: name, op, length, address, handle, keys, more_keys }
        | Self::ActiveRts { envelope: name, op, length, address, handle, keys, more_keys }) = self
        else {
            return None;
        };
        let descriptor = Descriptor { address, handle, keys: [keys, more_keys] };
        Some((matches!(self, Self::TagRts { .. }), [name, op, length], descriptor))
    }

    #[inline(always)]
    pub fn ats(op: u64, status: ucs::Status) -> Self {
        Self::Ats { op, status: u64::from(status.0 as u8), value: 0 }
    }
}

/// The status in an `Ats`: success, or an error that C code will take for one.
pub fn status_from(word: u64) -> ucs::Status {
    match ucs::Status(word as i8) {
        status @ ucs::Status(-99..=0) => status,
        _ => ucs::Status::IO_ERROR,
    }
}

/// The longest header of a user's.
pub const MAX_AM_HEADER: usize = 32 << 10;

/// What an active message has in one word: the id, the header's length, and the number of the reply endpoint plus one.
pub struct Envelope {
    pub id: u16,
    pub header: usize,
    pub reply: Option<u32>,
}

impl Envelope {
    #[inline(always)]
    pub fn pack(&self) -> u64 {
        u64::from(self.id)
            | (self.header as u64) << 16
            | self.reply.map_or(0, |number| u64::from(number) + 1) << 32
    }

    #[inline(always)]
    pub fn unpack(word: u64) -> Self {
        Self {
            id: word as u16,
            header: usize::from((word >> 16) as u16),
            reply: ((word >> 32) as u32).checked_sub(1),
        }
    }
}
