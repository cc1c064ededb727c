//! The settings without effect that are more than tuning. They decide who is reached and how, how
//! long a peer is waited for, or what is recorded, so whoever sets one is told that it does nothing.

use super::{ignored::Ignored, value};

pub(super) struct Unmet {
    /// Names without `UCX_`, and without their transport's prefix unless only that one is meant.
    pub names: &'static str,
    /// The values that get no warning: UCX's defaults, which saved files are full of, and those
    /// that say what rucx does anyway.
    pub quiet: &'static str,
    pub advice: &'static str,
}

const fn unmet(names: &'static str, quiet: &'static str, advice: &'static str) -> Unmet {
    Unmet { names, quiet, advice }
}

const DEVICES: &str = "UCX_NET_DEVICES chooses the devices";
const ABSENT: &str = "rucx has no such transport";
const PATH: &str = "the adapter and the fabric choose the path to a peer's port";
const PATIENCE: &str =
    "UCX_RC_TIMEOUT, UCX_RC_RETRY_COUNT and UCX_UD_TIMEOUT say how long a peer may be silent";
const CONNECTING: &str = "RUCX_CONNECT_TIMEOUT limits connecting";
const CACHE: &str = "the cache obeys UCX_RCACHE_ENABLE, _MAX_REGIONS and _MAX_SIZE";
const LOG: &str = "the log is one file, and is neither filtered nor limited";
const RECORDS: &str = "rucx keeps no profile or account of memory";
const HANDLER: &str = "rucx can only print a backtrace at a crash, with UCX_HANDLE_ERRORS=bt";

pub(super) static UNMET: &[Unmet] = &[
    unmet("MODULES", "all *", "UCX_TLS chooses the transports"),
    unmet("PLUGIN_PATH", "", "rucx loads no plug-ins"),
    unmet("SELF_NUM_DEVICES", "1", "UCX_TLS=^self turns that transport off"),
    unmet("MAX_NUM_EPS", "inf 256", "only UCX_RC_MAX_NUM_EPS limits endpoints"),
    unmet("TCP_PREFER_DEFAULT", "y", DEVICES),
    unmet("SINGLE_NET_DEVICE", "n", DEVICES),
    unmet("SOURCE_ADDRESS", "", DEVICES),
    unmet("PROTO_EMULATION_ENABLE", "y", "puts and gets travel as messages where they must"),
    unmet("RECOVERY_RETRIES", "inf", "an endpoint that has failed does not recover"),
    unmet("TCP_MAX_CONN_RETRIES", "25", CONNECTING),
    unmet("RDMA_CM_TIMEOUT", "10s", CONNECTING),
    unmet("SYN_CNT USER_TIMEOUT", "auto", "the same name under UCX_TCP_ holds for all sockets"),
    unmet("GID_INDEX PKEY SL TRAFFIC_CLASS", "auto", ABSENT),
    unmet("REVERSE_SL", "auto", "UCX_IB_SL holds both ways"),
    unmet("AR_ENABLE", "auto try", "UCX_IB_SL chooses the service level"),
    unmet("FLID_ROUTE", "y", PATH),
    unmet("LID_PATH_BITS", "0", PATH),
    unmet("LAG_PORT_AFFINITY DCT_PORT_AFFINITY", "auto default", PATH),
    unmet("COUNTER_SET_ID", "auto", "queue pairs count in their port's own set"),
    unmet("TIMEOUT", "1s 30s 5m", PATIENCE),
    unmet("FC_HARD_REQ_TIMEOUT", "5s", PATIENCE),
    unmet("LINGER_TIMEOUT", "5m", PATIENCE),
    unmet("IB_FORK_INIT", "try n", "libibverbs obeys RDMAV_FORK_SAFE"),
    unmet("IB_RCACHE", "try y", CACHE),
    unmet("IB_RCACHE_MAX_REGIONS IB_RCACHE_MAX_SIZE", "inf", CACHE),
    unmet("LOG_FILE_FILTER", "*", LOG),
    unmet("LOG_FILE_SIZE", "inf", LOG),
    unmet("LOG_FILE_ROTATE", "0", LOG),
    unmet("PROTO_INFO_DIR", "", "UCX_PROTO_INFO=y writes to the log"),
    unmet("PRINT_TRANSPORT_TABLES", "auto n", "ucx_info -d lists the transports"),
    unmet("STATS_DEST", "", "`rucx status` and `rucx run --report` show the statistics"),
    unmet("MEMTRACK_DEST PROFILE_MODE", "", RECORDS),
    unmet("MEMTRACK_LIMIT", "inf", RECORDS),
    unmet("LOG_LEVEL_TRIGGER", "fatal", HANDLER),
    unmet("ERROR_MAIL_TO", "", HANDLER),
];

pub(super) fn is_named(setting: &Ignored, name: &str) -> bool {
    name == setting.stem || name.strip_prefix(setting.prefix) == Some(setting.stem)
}

/// What to tell whoever gave this value to the setting, if anything.
pub(super) fn advice(setting: &Ignored, value: &str) -> Option<&'static str> {
    let row = UNMET.iter().find(|row| row.names.split(' ').any(|name| is_named(setting, name)))?;
    (!row.quiet.split(' ').any(|quiet| are_alike(quiet, value))).then_some(row.advice)
}

fn are_alike(a: &str, b: &str) -> bool {
    fn by<T: PartialEq>(parse: fn(&str) -> value::Parsed<T>, a: &str, b: &str) -> bool {
        parse(a).is_ok() && parse(a) == parse(b)
    }
    a.eq_ignore_ascii_case(b) || by(value::ternary, a, b) || by(value::time, a, b)
}
