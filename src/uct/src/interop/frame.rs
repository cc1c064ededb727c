//! The frames on UCX's sockets: a kind, a length of four bytes, and a body of little-endian fields.

use ucs::wire::Reader;

use crate::{
    MAX_MESSAGE,
    md::{Atomic, AtomicOp},
    message::{MAX_AM_HEADER, status_from},
};

pub(super) const PREFIX: usize = 5;

pub(super) mod kind {
    pub const WIREUP: u8 = 1;
    pub const TAG: u8 = 2;
    pub const TAG_FIRST: u8 = 3;
    pub const TAG_MIDDLE: u8 = 4;
    pub const SYNC: u8 = 6;
    pub const SYNC_FIRST: u8 = 7;
    pub const SYNC_ACK: u8 = 8;
    pub const RTS: u8 = 9;
    pub const ATS: u8 = 10;
    pub const RTR: u8 = 11;
    pub const DATA: u8 = 12;
    pub const STREAM: u8 = 15;
    pub const PUT: u8 = 17;
    pub const GET: u8 = 18;
    pub const GET_REPLY: u8 = 19;
    pub const ATOMIC: u8 = 20;
    pub const ATOMIC_REPLY: u8 = 21;
    pub const COMPLETION: u8 = 22;
    pub const AM: u8 = 23;
    pub const AM_FIRST: u8 = 24;
    pub const AM_MIDDLE: u8 = 25;
    pub const AM_WITH_REPLY: u8 = 26;
    pub const CONNECTION: u8 = 32;
    pub const WRITE: u8 = 33;
    pub const WRITTEN: u8 = 34;
    pub const KEEPALIVE: u8 = 35;
}

/// The longest frame that is taken. UCX's are at most 64 KiB by default, but Dask's manual has 8 MiB.
const MAX_FRAME: usize = 64 << 20;
/// The body of a write, without the bytes that follow it.
const WRITE_FIELDS: usize = 20;
/// The length of a write of no bytes.
pub(super) const PING: usize = PREFIX + WRITE_FIELDS;

/// The kind of the frame that `input` starts with, where its body starts, and how long that is with
/// any bytes that follow it. `None` if more input is needed. One that cannot be taken is endless.
pub(crate) fn measure(input: &[u8]) -> Option<(u8, usize, usize)> {
    let reader = &mut Reader(input);
    let (kind, length) = (reader.u8()?, half(reader)? as usize);
    let length = match kind {
        kind::WRITE if length == WRITE_FIELDS => {
            length.saturating_add(reader.u64().and(reader.u64())? as usize)
        }
        _ if kind == kind::WRITE || length > MAX_FRAME => usize::MAX,
        _ => length,
    };
    Some((kind, PREFIX, length))
}

/// By UCX's number for each.
pub(super) const ATOMIC_OPS: [AtomicOp; 6] = {
    use AtomicOp::*;
    [Add, And, Or, Xor, Swap, CompareSwap]
};

/// The start of a frame that is being written.
#[derive(Clone, Copy)]
pub(super) struct Head {
    bytes: [u8; 64],
    length: usize,
}

impl Head {
    #[inline(always)]
    pub fn new(kind: u8) -> Self {
        Self { bytes: [kind; 64], length: PREFIX }
    }

    #[inline(always)]
    pub fn bytes(mut self, field: &[u8]) -> Self {
        self.bytes[self.length..][..field.len()].copy_from_slice(field);
        self.length += field.len();
        self
    }

    #[inline(always)]
    pub fn byte(self, field: u8) -> Self {
        self.bytes(&[field])
    }

    #[inline(always)]
    pub fn half(self, field: u32) -> Self {
        self.bytes(&field.to_le_bytes())
    }

    #[inline(always)]
    pub fn word(self, field: u64) -> Self {
        self.bytes(&field.to_le_bytes())
    }

    #[inline(always)]
    pub fn of_write(address: u64, length: usize, number: u32) -> Self {
        Self::new(kind::WRITE).word(address).word(length as u64).half(number)
    }

    /// Its bytes, for a frame in which `more` follow them.
    #[inline(always)]
    pub fn before(&mut self, more: usize) -> &[u8] {
        let more = if self.bytes[0] == kind::WRITE { 0 } else { more };
        let length = (self.length - PREFIX + more) as u32;
        self.bytes[1..PREFIX].copy_from_slice(&length.to_le_bytes());
        &self.bytes[..self.length]
    }

    /// The whole frame.
    pub fn with(mut self, rest: &[u8]) -> Vec<u8> {
        [self.before(rest.len()), rest].concat()
    }
}

/// What the first frame of a message says of the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Whole {
    pub name: u64,
    pub length: usize,
}

/// What an active message has besides its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Active<'a> {
    pub id: u16,
    pub header: &'a [u8],
    /// The id of the endpoint on which to answer.
    pub reply: Option<u64>,
}

/// A `request` is its sender's name for an operation, and an `endpoint` the receiver's id of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame<'a> {
    Wireup(&'a [u8]),
    Tag {
        tag: u64,
        request: Option<u64>,
        whole: Option<Whole>,
        data: &'a [u8],
    },
    Active {
        active: Active<'a>,
        whole: Option<Whole>,
        data: &'a [u8],
    },
    /// The next bytes of either.
    Middle {
        name: u64,
        offset: u64,
        data: &'a [u8],
    },
    TagRts {
        tag: u64,
        endpoint: u64,
        request: u64,
        length: usize,
    },
    ActiveRts {
        active: Active<'a>,
        endpoint: u64,
        request: u64,
        length: usize,
    },
    Rtr {
        request: u64,
        sink: u64,
        length: u64,
        offset: u64,
    },
    /// Ends a synchronous or an announced send.
    Answer {
        request: u64,
        status: ucs::Status,
    },
    Data {
        is_get: bool,
        request: u64,
        offset: u64,
        data: &'a [u8],
    },
    Stream {
        endpoint: u64,
        data: &'a [u8],
    },
    Put {
        address: u64,
        endpoint: u64,
        data: &'a [u8],
    },
    Get {
        address: u64,
        length: usize,
        request: u64,
    },
    Atomic {
        address: u64,
        endpoint: u64,
        request: Option<u64>,
        atomic: Atomic,
    },
    AtomicReply {
        request: u64,
        value: u64,
    },
    /// One put's frame, or one atomic that fetches nothing, has been carried out.
    Completion,
    Connection(u32),
    /// `data` is the start of the bytes that follow it. One without any serves to flush.
    Write {
        address: u64,
        length: usize,
        number: u32,
        data: &'a [u8],
    },
    /// Answers the write with this number, and all before it.
    Written(u32),
    Keepalive,
}

fn length(reader: &mut Reader<'_>) -> Option<usize> {
    Some(reader.u64()? as usize).filter(|length| *length <= MAX_MESSAGE)
}

fn half(reader: &mut Reader<'_>) -> Option<u32> {
    reader.array().map(u32::from_le_bytes)
}

/// An atomic's value of 4 or 8 bytes.
fn value(bytes: &[u8]) -> Option<u64> {
    matches!(bytes.len(), 4 | 8)
        .then(|| bytes.iter().rfold(0, |word, it| word << 8 | u64::from(*it)))
}

/// Takes `length` bytes off the end.
fn footer<'a>(reader: &mut Reader<'a>, length: usize) -> Option<Reader<'a>> {
    reader.0.split_off(reader.0.len().checked_sub(length)?..).map(Reader)
}

impl<'a> Active<'a> {
    /// `word` describes it, and its header is taken off the end of `reader`.
    fn read(word: u64, endpoint: Option<u64>, reader: &mut Reader<'a>) -> Option<Self> {
        let length = Some((word >> 32) as usize).filter(|length| *length <= MAX_AM_HEADER)?;
        let reply = endpoint.filter(|_| word >> 16 & 1 != 0);
        Some(Self { id: word as u16, header: footer(reader, length)?.0, reply })
    }

    pub fn word(id: u16, wants_reply: bool, header: usize) -> u64 {
        u64::from(id) | u64::from(wants_reply) << 16 | (header as u64) << 32
    }
}

impl<'a> Frame<'a> {
    /// Whether all its fields come before its data, so that its start can be read alone.
    pub fn has_no_footer(kind: u8) -> bool {
        use kind::*;
        matches!(kind, TAG | TAG_FIRST | TAG_MIDDLE | SYNC | SYNC_FIRST | DATA | GET_REPLY)
    }

    /// Whether the peer's user has begun it, and the id of any endpoint that it names.
    #[inline(always)]
    pub fn origin(&self) -> Option<Option<u64>> {
        match *self {
            Self::Tag { .. } | Self::Get { .. } => Some(None),
            Self::Active { active, .. } => Some(active.reply),
            Self::TagRts { endpoint, .. }
            | Self::ActiveRts { endpoint, .. }
            | Self::Stream { endpoint, .. }
            | Self::Put { endpoint, .. }
            | Self::Atomic { endpoint, .. } => Some(Some(endpoint)),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn decode(kind: u8, body: &'a [u8]) -> Option<Self> {
        use kind::*;
        let reader = &mut Reader(body);
        Some(match kind {
            WIREUP => Self::Wireup(body),
            TAG | TAG_FIRST | SYNC | SYNC_FIRST => {
                let (tag, mut whole, mut request) = (reader.u64()?, None, None);
                if matches!(kind, TAG_FIRST | SYNC_FIRST) {
                    whole = Some(Whole { length: length(reader)?, name: reader.u64()? });
                }
                if matches!(kind, SYNC | SYNC_FIRST) {
                    request = Some(reader.u64().and(reader.u64())?);
                }
                Self::Tag { tag, request, whole, data: reader.0 }
            }
            TAG_MIDDLE => {
                Self::Middle { name: reader.u64()?, offset: reader.u64()?, data: reader.0 }
            }
            AM | AM_WITH_REPLY | AM_FIRST => {
                let (mut word, mut endpoint, mut whole) = (reader.u64()?, None, None);
                if kind == AM_WITH_REPLY {
                    (word, endpoint) = (word | 1 << 16, footer(reader, 8)?.u64());
                } else if kind == AM_FIRST {
                    let end = &mut footer(reader, 24)?;
                    let name = end.u64()?;
                    (endpoint, whole) = (end.u64(), Some(Whole { name, length: length(end)? }));
                }
                Self::Active {
                    active: Active::read(word, endpoint, reader)?,
                    whole,
                    data: reader.0,
                }
            }
            AM_MIDDLE => Self::Middle {
                offset: reader.u64()?,
                name: footer(reader, 16)?.u64()?,
                data: reader.0,
            },
            RTS => {
                let (word, endpoint, request) = (reader.u64()?, reader.u64()?, reader.u64()?);
                let length = reader.u64().and(length(reader))?;
                match reader.u8()? {
                    0 => Self::TagRts { tag: word, endpoint, request, length },
                    1 => Self::ActiveRts {
                        active: Active::read(word, Some(endpoint), reader)?,
                        endpoint,
                        request,
                        length,
                    },
                    _ => return None,
                }
            }
            RTR => Self::Rtr {
                request: reader.u64()?,
                sink: reader.u64()?,
                length: reader.u64().and(reader.u64())?,
                offset: reader.u64()?,
            },
            SYNC_ACK => Self::Answer { request: reader.u64()?, status: ucs::Status::OK },
            ATS => {
                Self::Answer { request: reader.u64()?, status: status_from(reader.u8()?.into()) }
            }
            DATA | GET_REPLY => {
                let (request, offset) = (reader.u64()?, reader.u64()?);
                Self::Data { is_get: kind == GET_REPLY, request, offset, data: reader.0 }
            }
            STREAM => Self::Stream { endpoint: reader.u64()?, data: reader.0 },
            PUT => {
                let (address, endpoint, _memory_type) =
                    (reader.u64()?, reader.u64()?, half(reader)?);
                Self::Put { address, endpoint, data: reader.0 }
            }
            GET => Self::Get {
                address: reader.u64()?,
                length: length(reader)?,
                request: reader.u64().and(reader.u64())?,
            },
            ATOMIC => {
                let (address, endpoint, request) = (reader.u64()?, reader.u64()?, reader.u64()?);
                let (width, op) =
                    (reader.u8()?.into(), *ATOMIC_OPS.get(usize::from(reader.u8()?))?);
                let operand = value(reader.bytes(width)?)?;
                let swap =
                    if op == AtomicOp::CompareSwap { value(reader.bytes(width)?)? } else { 0 };
                let atomic = Atomic { op, wide: width == 8, operand, swap };
                Self::Atomic {
                    address,
                    endpoint,
                    request: Some(request).filter(|it| *it != 0),
                    atomic,
                }
            }
            ATOMIC_REPLY => Self::AtomicReply { request: reader.u64()?, value: value(reader.0)? },
            COMPLETION => Self::Completion,
            CONNECTION => Self::Connection(half(reader)?),
            WRITE => Self::Write {
                address: reader.u64()?,
                length: length(reader)?,
                number: half(reader)?,
                data: reader.0,
            },
            WRITTEN => Self::Written(half(reader)?),
            KEEPALIVE => Self::Keepalive,
            _ => return None,
        })
    }
}
