//! The tests, under UCX's names and titles.

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

#[derive(Clone, Copy, PartialEq)]
pub enum Pattern {
    /// Each side answers the other; the figure is half a round trip.
    PingPong,
    /// One operation at a time, each awaited.
    Awaited,
    /// A window of operations at a time.
    Stream,
}

pub struct Kind {
    pub name: &'static str,
    pub is_uct: bool,
    /// As the measuring program names it.
    pub operation: &'static str,
    pub pattern: Pattern,
    pub title: &'static str,
}

const fn ucp(
    name: &'static str,
    operation: &'static str,
    pattern: Pattern,
    title: &'static str,
) -> Kind {
    Kind { name, is_uct: false, operation, pattern, title }
}

const fn uct(
    name: &'static str,
    operation: &'static str,
    pattern: Pattern,
    title: &'static str,
) -> Kind {
    Kind { is_uct: true, ..ucp(name, operation, pattern, title) }
}

use Pattern::{Awaited, PingPong, Stream};

static KINDS: &[Kind] = &[
    ucp("tag_lat", "tag", PingPong, "tag match latency"),
    ucp("tag_bw", "tag", Stream, "tag match bandwidth"),
    ucp("tag_sync_lat", "tag-sync", PingPong, "tag sync match latency"),
    ucp("tag_sync_bw", "tag-sync", Stream, "tag sync match bandwidth"),
    ucp("ucp_am_lat", "am", PingPong, "am latency"),
    ucp("ucp_am_bw", "am", Stream, "am bandwidth / message rate"),
    ucp("stream_lat", "stream", PingPong, "stream latency"),
    ucp("stream_bw", "stream", Stream, "stream bandwidth"),
    ucp("ucp_put_lat", "put", PingPong, "put latency"),
    ucp("ucp_put_bw", "put", Stream, "put bandwidth"),
    ucp("ucp_get", "get", Awaited, "get latency / bandwidth / message rate"),
    ucp("ucp_add", "add", Stream, "atomic add bandwidth / message rate"),
    ucp("ucp_fadd", "fadd", Awaited, "atomic fetch-and-add latency / bandwidth / rate"),
    ucp("ucp_swap", "swap", Awaited, "atomic swap latency / bandwidth / rate"),
    ucp("ucp_cswap", "cswap", Awaited, "atomic compare-and-swap latency / bandwidth / rate"),
    uct("am_lat", "am", PingPong, "active message latency"),
    uct("am_bw", "am", Stream, "active message bandwidth / message rate"),
    uct("put_lat", "put", PingPong, "put latency"),
    uct("put_bw", "put", Stream, "put bandwidth / message rate"),
    uct("get", "get", Awaited, "get latency / bandwidth / message rate"),
    uct("get_bw", "get", Stream, "get bandwidth / message rate"),
    uct("add_lat", "add", PingPong, "atomic add latency"),
    uct("add_mr", "add", Stream, "atomic add message rate"),
    uct("fadd", "fadd", Awaited, "atomic fetch-and-add latency / rate"),
    uct("swap", "swap", Awaited, "atomic swap latency / rate"),
    uct("cswap", "cswap", Awaited, "atomic compare-and-swap latency / rate"),
];

impl Kind {
    pub fn parser() -> impl TypedValueParser<Value = &'static Self> {
        let value = |kind: &Self| {
            PossibleValue::new(kind.name).help(format!("{}: {}", kind.api(), kind.title))
        };
        PossibleValuesParser::new(KINDS.iter().map(value))
            .try_map(|name| KINDS.iter().find(|kind| kind.name == name).ok_or("no such test"))
    }

    pub fn api(&self) -> &'static str {
        if self.is_uct { "UCT" } else { "UCP" }
    }

    pub fn is_atomic(&self) -> bool {
        matches!(self.operation, "add" | "fadd" | "swap" | "cswap")
    }

    pub fn is_one_sided(&self) -> bool {
        self.is_atomic() || matches!(self.operation, "put" | "get")
    }
}
