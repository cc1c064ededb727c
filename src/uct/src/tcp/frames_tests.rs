//! The splitter against the messages that were framed, wherever the stream is cut.

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::frames::{MAX_LEFTOVER, Splitter, prefix};
use crate::{Event, MAX_HEADER, MAX_MESSAGE};

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn cuts_do_not_change_the_messages(
        sent in vec((any::<u8>(), prop_oneof![vec(any::<u8>(), 0..3), vec(any::<u8>(), 0..200)]), 0..12),
        cuts in vec(prop_oneof![1..10_usize, 1..400_usize], 1..8),
    ) {
        let stream: Vec<u8> =
            sent.iter().flat_map(|(id, bytes)| [&prefix(*id, bytes.len())[..], bytes].concat()).collect();
        let (mut splitter, mut got) = (Splitter::default(), Vec::<(u8, Vec<u8>)>::new());
        let (mut start, mut end, mut cuts) = (0, 0, cuts.iter().cycle());
        while end < stream.len() {
            end = stream.len().min(end + cuts.next().unwrap());
            while let Some(piece) = splitter.next(&stream[start..end]).unwrap() {
                let input = &stream[start..end];
                start += piece.end;
                match piece.event(0, input) {
                    Event::Message { id, data, remaining, .. } => {
                        prop_assert!(remaining == 0 || data.len() >= MAX_HEADER);
                        prop_assert_eq!(data.len() + remaining, sent[got.len()].1.len());
                        got.push((id, data.to_vec()));
                    }
                    Event::Data { data, .. } => got.last_mut().unwrap().1.extend(data),
                    event => prop_assert!(false, "unexpected {event:?}"),
                }
            }
            prop_assert!(end - start <= MAX_LEFTOVER);
        }
        prop_assert_eq!((got, start), (sent, stream.len()));
    }
}

#[test]
fn a_frame_past_the_longest_message_is_refused() {
    assert!(Splitter::default().next(&prefix(0, MAX_MESSAGE)).is_ok());
    assert!(Splitter::default().next(&prefix(0, MAX_MESSAGE + 1)).is_err());
}
