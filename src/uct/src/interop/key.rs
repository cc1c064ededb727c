//! UCX's remote keys. Over TCP they need to hold nothing but the kind of memory.

/// Goes before rucx's own key. To UCX it is a key for host memory, with an entry for a memory domain
/// that no peer has reached, and an unknown device. The entry says that more follows.
pub(crate) const PREFIX: [u8; 15] = *b"\0\x80\0\0\0\0\0\0\0\x04rucx\xff";

/// Whether a key starts with `start`. It is read no further than it agrees.
pub(crate) fn starts_with<'a>(prefix: &impl Fn(usize) -> Option<&'a [u8]>, start: &[u8]) -> bool {
    (1..=start.len()).all(|length| prefix(length) == Some(&start[..length]))
}

/// The kind of memory in a key of UCX's, which each put and get has to repeat.
pub(crate) fn memory_type<'a>(prefix: impl Fn(usize) -> Option<&'a [u8]>) -> Option<u8> {
    prefix(9)?.last().copied()
}
