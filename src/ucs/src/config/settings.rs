//! The settings that rucx acts on: their names, defaults and effects.

use std::{
    ops::RangeInclusive,
    path::{self, Path, PathBuf},
    time::Duration,
};

use super::{
    BadValues, gpu,
    list::{self, AllowList},
    rdma,
    value::{self, Parsed},
    verbs,
};

const KEEPIDLE: Duration = Duration::from_secs(10);
const SILENCE: Duration = Duration::from_secs(30);
const POSIX_DIR: &str = "/dev/shm";

/// Which addresses of an interface TCP uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IpVersions {
    Both,
    Only4,
    Only6,
    /// IPv4 only on an interface that has no other address.
    Prefer6,
}

/// The values that the other layers read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// Transport names and aliases, in lower case. A leading `\` asks for the exact name.
    pub tls: AllowList,
    pub net_devices: AllowList,
    pub rdma: rdma::RdmaSettings,
    pub gpu: gpu::GpuSettings,
    pub shm_devices: AllowList,
    pub self_devices: AllowList,
    pub acc_devices: AllowList,
    pub bad_values: BadValues,
    /// Whether to warn of values that are not obeyed, such as the names of absent devices.
    pub warn_invalid: bool,
    /// The size from which a local peer is sent to by rendezvous. `None` is auto.
    pub rndv_thresh_intra: Option<usize>,
    /// The same for a peer on another host.
    pub rndv_thresh_inter: Option<usize>,
    /// The size from which a ring's record is written past the cache. `None` is auto.
    pub past_cache_from: Option<usize>,
    /// `None` leaves the port to the kernel.
    pub tcp_port_range: Option<RangeInclusive<u16>>,
    pub tcp_ip_versions: IpVersions,
    pub tcp_bridges: bool,
    /// Milliseconds that sent bytes may stay unacknowledged. `None` leaves it to the kernel.
    pub tcp_user_timeout: Option<u32>,
    /// `None` turns keepalive off.
    pub tcp_keepidle: Option<Duration>,
    pub tcp_keepintvl: Duration,
    pub tcp_keepcnt: u32,
    /// `None` binds only where the kernel would choose another source address.
    pub tcp_bind_source: Option<bool>,
    /// At most `i32::MAX`. `None` leaves the size to the kernel.
    pub tcp_sndbuf: Option<usize>,
    pub tcp_rcvbuf: Option<usize>,
    /// Whether to log the protocols of each new kind of link. `None` leaves it to the log level.
    pub proto_info: Option<bool>,
    /// A blocking send below this size completes without a receive.
    pub rndv_send_nbr_thresh: usize,
    /// The bytes of one peer's unmatched messages that are held before it is slowed.
    pub eager_budget: usize,
    /// Where sockets for peers in other network namespaces are made.
    pub shm_dirs: Vec<PathBuf>,
    /// Whether to lift Yama's restriction on cross-memory attach once a local peer connects.
    pub allow_ptrace: bool,
    /// Whether that goes for all of the user's processes, and not only for the job's.
    pub allow_any_ptracer: bool,
    /// Whether idle progress yields while more local peers are busy than there are processors.
    pub yield_when_crowded: bool,
    /// Whether the service thread drives a worker whose user makes no call.
    pub async_progress: bool,
    /// Whether addresses and keys are ones that UCX reads, and its workers are admitted.
    pub ucx_peers: bool,
    /// What a peer on UCX is taken to have for `UCX_TCP_RX_SEG_SIZE` and `UCX_CM_USE_ALL_DEVICES`.
    pub ucx_segment: usize,
    pub ucx_all_devices: bool,
    /// The most TCP connections to one peer.
    pub tcp_streams: usize,
    /// How long a TCP address may take to accept a connection. Always finite.
    pub connect_timeout: Duration,
    /// How long a peer may leave data unanswered before there is a warning.
    pub silence_warning: Option<Duration>,
    /// Where each worker leaves its last description.
    pub report_dir: Option<PathBuf>,
    /// Whether a crash prints a backtrace, and whether it was asked to wait for a debugger too.
    pub backtrace: bool,
    pub wants_debugger: bool,
    /// Whether libc may be patched to report changes to the address space.
    pub memory_hooks: bool,
    pub rcache_enable: bool,
    pub rcache_max_regions: usize,
    pub rcache_max_size: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            tls: AllowList::All,
            net_devices: AllowList::All,
            rdma: Default::default(),
            gpu: Default::default(),
            shm_devices: AllowList::All,
            self_devices: AllowList::All,
            acc_devices: AllowList::All,
            bad_values: BadValues::default(),
            warn_invalid: true,
            rndv_thresh_intra: None,
            rndv_thresh_inter: None,
            past_cache_from: None,
            tcp_port_range: None,
            tcp_ip_versions: IpVersions::Both,
            tcp_bridges: true,
            tcp_user_timeout: None,
            tcp_keepidle: Some(KEEPIDLE),
            tcp_keepintvl: Duration::from_secs(2),
            tcp_keepcnt: 5,
            tcp_bind_source: None,
            tcp_sndbuf: None,
            tcp_rcvbuf: None,
            proto_info: None,
            rndv_send_nbr_thresh: 256 << 10,
            eager_budget: 16 << 20,
            shm_dirs: vec!["/dev/shm".into(), "/tmp".into()],
            allow_ptrace: true,
            allow_any_ptracer: false,
            yield_when_crowded: true,
            async_progress: true,
            ucx_peers: false,
            ucx_segment: 64 << 10,
            ucx_all_devices: true,
            tcp_streams: 4,
            connect_timeout: Duration::from_secs(30),
            silence_warning: Some(SILENCE),
            report_dir: None,
            backtrace: false,
            wants_debugger: false,
            memory_hooks: true,
            rcache_enable: true,
            rcache_max_regions: 4096,
            rcache_max_size: 16 << 30,
        }
    }
}

pub(super) struct Setting {
    pub name: &'static str,
    /// The text that gives the value in `Settings::default`.
    pub default: &'static str,
    /// For `ucx_info -f` and `docs/settings.md`, which `make docs` regenerates.
    pub doc: &'static str,
    /// An empty value is an empty list here; elsewhere it is the default.
    pub is_list: bool,
    /// Runs on a field that still holds its default, and changes nothing if it fails.
    pub apply: fn(&mut Settings, &str) -> Parsed<()>,
}

pub(super) const LOG_LEVEL: &str = "UCX_LOG_LEVEL";
pub(super) const LOG_FILE: &str = "UCX_LOG_FILE";
pub(super) const WARN_UNUSED: &str = "UCX_WARN_UNUSED_ENV_VARS";

/// Applied in this order, so that `inf` in a later keepalive setting overrides the idle time.
pub(super) static TABLE: &[Setting] = &[
    Setting {
        name: "UCX_TLS",
        default: "all",
        doc: "The transports to use, by name or by UCX's aliases such as `sm`, or after `^` those \
              to leave out. `\\name` is an exact name. One that is absent only warns.",
        is_list: true,
        apply: |s, text| list::allow_list(&text.to_ascii_lowercase()).map(|list| s.tls = list),
    },
    Setting {
        name: "UCX_NET_DEVICES",
        default: "all",
        doc: "The network interfaces, and RDMA ports such as `mlx5_0:1`, to use; or after `^` \
              those to leave out. `mlx5_0` is all its ports.",
        is_list: true,
        apply: |s, text| list::allow_list(text).map(|list| s.net_devices = list),
    },
    Setting {
        name: "UCX_SHM_DEVICES",
        default: "all",
        doc: "The shared-memory devices to use.",
        is_list: true,
        apply: |s, text| list::allow_list(text).map(|list| s.shm_devices = list),
    },
    Setting {
        name: "UCX_SELF_DEVICES",
        default: "all",
        doc: "The devices by which a worker reaches itself.",
        is_list: true,
        apply: |s, text| list::allow_list(text).map(|list| s.self_devices = list),
    },
    Setting {
        name: "UCX_ACC_DEVICES",
        default: "all",
        doc: "The GPU devices to use, as `ucx_info -d` names them.",
        is_list: true,
        apply: |s, text| list::allow_list(text).map(|list| s.acc_devices = list),
    },
    Setting {
        name: "UCX_RNDV_THRESH",
        default: "intra:auto,inter:auto",
        doc: "The size from which a message waits for its receive before it is sent. Give one \
              size, or `intra:` for this host and `inter:` for others.",
        is_list: false,
        apply: |s, text| {
            [s.rndv_thresh_intra, s.rndv_thresh_inter] =
                value::intra_and_inter(text)?.map(|size| size.chosen(usize::MAX));
            Ok(())
        },
    },
    Setting {
        name: "UCX_RNDV_SEND_NBR_THRESH",
        default: "256K",
        doc: "The size from which a blocking send, such as Open MPI's `MPI_Send`, may wait for its \
              receive. It applies while `UCX_RNDV_THRESH` is `auto`.",
        is_list: false,
        apply: |s, text| {
            let size = value::size(text)?.finite(s.rndv_send_nbr_thresh);
            s.rndv_send_nbr_thresh = size.unwrap_or(usize::MAX);
            Ok(())
        },
    },
    Setting {
        name: "UCX_NT_BUFFER_TRANSFER_MIN",
        default: "auto",
        doc: "On x86-64, the size from which a piece of a local message, at most 16 KiB, is written \
              with non-temporal stores. With auto, each connection times both kinds of store.",
        is_list: false,
        apply: |s, text| value::size(text).map(|size| s.past_cache_from = size.chosen(usize::MAX)),
    },
    verbs::GID_INDEX,
    verbs::SL,
    verbs::TRAFFIC_CLASS,
    verbs::PKEY,
    verbs::PATH_MTU,
    verbs::HOP_LIMIT,
    verbs::IS_GLOBAL,
    verbs::ADDR_TYPE,
    verbs::NUM_PATHS,
    verbs::REACHABILITY_MODE,
    verbs::LOCAL_SUBNET,
    verbs::SUBNET_PREFIX_LEN,
    verbs::SUBNETS,
    verbs::RX_QUEUE_LEN,
    verbs::TX_QUEUE_LEN,
    verbs::RC_TIMEOUT,
    verbs::RETRY_COUNT,
    verbs::RNR_TIMEOUT,
    verbs::RNR_RETRY_COUNT,
    verbs::MAX_NUM_EPS,
    verbs::UD_TIMEOUT,
    rdma::DC_NUM_DCI,
    rdma::SUBNET_PREFIX,
    rdma::RELAXED_ORDERING,
    rdma::REG_METHODS,
    rdma::SOCKADDR_TLS_PRIORITY,
    rdma::KEEPALIVE_INTERVAL,
    rdma::MAX_RNDV_RAILS,
    rdma::MAX_RMA_RAILS,
    rdma::NUM_EPS,
    rdma::ATOMIC_MODE,
    rdma::ZCOPY_THRESH,
    gpu::IPC_CACHE,
    gpu::IPC_CACHE_MAX_REGIONS,
    gpu::IPC_CACHE_MAX_SIZE,
    gpu::MNNVL,
    gpu::DIRECT_RDMA,
    gpu::KERNEL,
    Setting {
        name: "UCX_TCP_PORT_RANGE",
        default: "0",
        doc: "The ports that workers listen on, such as `20000-20100`. With 0 the kernel chooses.",
        is_list: false,
        apply: |s, text| value::port_range(text).map(|range| s.tcp_port_range = range),
    },
    Setting {
        name: "UCX_TCP_AF_PRIO",
        default: "inet,inet6",
        doc: "The IP versions that TCP uses. With inet6 first, an interface that has both uses \
              only IPv6.",
        is_list: false,
        apply: |s, text| {
            let versions = list::words(text).map(|word| value::one_of(word, &["inet", "inet6"]));
            s.tcp_ip_versions = match versions.collect::<Parsed<Vec<_>>>()?[..] {
                [0] => IpVersions::Only4,
                [1] => IpVersions::Only6,
                [1, ..] => IpVersions::Prefer6,
                _ => IpVersions::Both,
            };
            Ok(())
        },
    },
    Setting {
        name: "UCX_TCP_BRIDGE_ENABLE",
        default: "y",
        doc: "Whether TCP uses interfaces that are bridges.",
        is_list: false,
        apply: |s, text| value::boolean(text).map(|allow| s.tcp_bridges = allow),
    },
    Setting {
        name: "UCX_TCP_USER_TIMEOUT",
        default: "auto",
        doc: "How long sent bytes may stay unacknowledged, or unread by a peer whose buffer is \
              full, before the kernel ends the connection. With auto or 0 it has no such limit.",
        is_list: false,
        apply: |s, text| {
            let text = if text.trim_end_matches(['m', 'u', 's']) == "0" { "auto" } else { text };
            if let value::Amount::Of(time) = value::time(text)? {
                s.tcp_user_timeout = Some(time.as_millis().clamp(1, i32::MAX as u128) as u32);
            }
            Ok(())
        },
    },
    Setting {
        name: "UCX_TCP_KEEPIDLE",
        default: "10s",
        doc: "The silence on a TCP connection after which the peer is probed; inf never probes.",
        is_list: false,
        apply: |s, text| {
            let text = if text.eq_ignore_ascii_case("off") { "inf" } else { text };
            s.tcp_keepidle = value::time(text)?.finite(KEEPIDLE);
            Ok(())
        },
    },
    Setting {
        name: "UCX_TCP_KEEPINTVL",
        default: "2s",
        doc: "The time between probes; inf never probes.",
        is_list: false,
        apply: |s, text| {
            match value::time(text)?.finite(s.tcp_keepintvl) {
                Some(time) => s.tcp_keepintvl = time,
                None => s.tcp_keepidle = None,
            }
            Ok(())
        },
    },
    Setting {
        name: "UCX_TCP_EP_BIND_SRC_ADDR",
        default: "try",
        doc: "Whether a connection is bound to [an address of an allowed \
              interface](transports.md#tcp-on-hosts-with-several-adapters). With try it is unless the \
              kernel would choose the same; with n the kernel always chooses.",
        is_list: false,
        apply: |s, text| value::ternary(text).map(|binds| s.tcp_bind_source = binds),
    },
    Setting {
        name: "UCX_TCP_KEEPCNT",
        default: "auto",
        doc: "The unanswered probes after which the peer is lost, 1 to 127; auto is 5, and inf \
              never probes.",
        is_list: false,
        apply: |s, text| {
            // Linux refuses more than 127.
            match value::count(text, 1..=127)?.finite(s.tcp_keepcnt) {
                Some(count) => s.tcp_keepcnt = count,
                None => s.tcp_keepidle = None,
            }
            Ok(())
        },
    },
    Setting {
        name: "UCX_TCP_SNDBUF",
        default: "auto",
        doc: "The size of a socket's send buffer; with auto the kernel chooses.",
        is_list: false,
        apply: |s, text| socket_buffer(text).map(|size| s.tcp_sndbuf = size),
    },
    Setting {
        name: "UCX_TCP_RCVBUF",
        default: "auto",
        doc: "The size of a socket's receive buffer.",
        is_list: false,
        apply: |s, text| socket_buffer(text).map(|size| s.tcp_rcvbuf = size),
    },
    Setting {
        name: "UCX_MEM_EVENTS",
        default: "y",
        doc: "Whether libc may be patched to report unmapped memory, once something needs that.",
        is_list: false,
        apply: |s, text| value::boolean(text).map(|allow| s.memory_hooks = allow),
    },
    Setting {
        name: "UCX_MEM_MMAP_HOOK_MODE",
        default: "bistro",
        doc: "`none` forbids patching libc, as `UCX_MEM_EVENTS=n` does; `reloc` means `bistro`.",
        is_list: false,
        apply: |s, text| {
            let is_on = value::boolean(text)
                .or_else(|_| value::one_of(text, &["none", "reloc", "bistro"]).map(|at| at > 0));
            s.memory_hooks &= is_on?;
            Ok(())
        },
    },
    Setting {
        name: "UCX_RCACHE_ENABLE",
        default: "try",
        doc: "Whether buffers stay registered with an adapter between uses, where that is safe.",
        is_list: false,
        apply: |s, text| value::ternary(text).map(|on| s.rcache_enable = on != Some(false)),
    },
    Setting {
        name: "UCX_RCACHE_MAX_REGIONS",
        default: "4096",
        doc: "The most registrations that one adapter's cache keeps.",
        is_list: false,
        apply: |s, text| {
            let count = value::count(text, 0..=u32::MAX)?.finite(s.rcache_max_regions as u32);
            s.rcache_max_regions = count.map_or(usize::MAX, |count| count as usize);
            Ok(())
        },
    },
    Setting {
        name: "UCX_RCACHE_MAX_SIZE",
        default: "16G",
        doc: "The most bytes that one adapter's cache keeps registered.",
        is_list: false,
        apply: |s, text| {
            s.rcache_max_size = value::size(text)?.finite(s.rcache_max_size).unwrap_or(usize::MAX);
            Ok(())
        },
    },
    Setting {
        name: LOG_LEVEL,
        default: "WARN",
        doc: "The last level that is logged: fatal, error, warn, diag, info or debug. UCX's \
              trace, req, data, async, func and poll are accepted too.",
        is_list: false,
        apply: |_, text| value::level(text).map(drop),
    },
    Setting {
        name: LOG_FILE,
        default: "",
        doc: "Where the log goes instead of stderr: stdout, or a path with %h and %p.",
        is_list: false,
        apply: |_, _| Ok(()),
    },
    Setting {
        name: "UCX_PROTO_INFO",
        default: "auto",
        doc: "Whether a worker logs the protocol and lanes for each size, once for each kind of \
              connection; auto does from level debug on. UCX's `used` and patterns mean `y`.",
        is_list: false,
        apply: |s, text| {
            let is_auto = text.eq_ignore_ascii_case("auto");
            s.proto_info = (!is_auto).then(|| value::boolean(text).unwrap_or(true));
            Ok(())
        },
    },
    Setting {
        name: "UCX_HANDLE_ERRORS",
        default: "none",
        doc: "With `bt`, a crash [prints a backtrace](status.md#a-backtrace-at-a-crash). UCX's \
              `freeze` and `debug` do no more than that.",
        is_list: false,
        apply: |s, text| {
            const MODES: [&str; 4] = ["none", "bt", "freeze", "debug"];
            let modes = list::words(text).map(|word| value::one_of(word, &MODES));
            let most = modes.collect::<Parsed<Vec<_>>>()?.into_iter().max().unwrap_or(0);
            (s.backtrace, s.wants_debugger) = (most > 0, most > 1);
            Ok(())
        },
    },
    Setting {
        name: "RUCX_SILENCE_WARNING",
        default: "30s",
        doc: "How long a peer may leave waiting data unanswered before [one \
              warning](status.md#a-peer-that-does-not-answer) names it; inf never warns.",
        is_list: false,
        apply: |s, text| value::time(text).map(|time| s.silence_warning = time.finite(SILENCE)),
    },
    Setting {
        name: "RUCX_REPORT_DIR",
        default: "",
        doc: "A directory of the user's in which each worker leaves its figures when it ends. \
              `rucx run --report` sets it.",
        is_list: false,
        apply: |s, text| {
            s.report_dir = path::absolute(text).ok();
            Ok(())
        },
    },
    Setting {
        name: WARN_UNUSED,
        default: "y",
        doc: "Whether to warn about names that are not settings.",
        is_list: false,
        apply: |_, text| value::boolean(text).map(drop),
    },
    Setting {
        name: "UCX_WARN_INVALID_CONFIG",
        default: "y",
        doc: "Whether to warn about transports and devices that are absent, and about values and \
              lines that are not obeyed.",
        is_list: false,
        apply: |s, text| value::boolean(text).map(|warns| s.warn_invalid = warns),
    },
    Setting {
        name: "RUCX_EAGER_BUDGET",
        default: "16M",
        doc: "The bytes of one peer's unmatched messages that a worker holds before it slows that \
              peer down.",
        is_list: false,
        apply: |s, text| {
            s.eager_budget = value::size(text)?.finite(s.eager_budget).unwrap_or(usize::MAX);
            Ok(())
        },
    },
    Setting {
        name: "RUCX_SHM_DIRS",
        default: "/dev/shm,/tmp",
        doc: "Absolute directories in which peers from other network namespaces find this \
              process. May be empty.",
        is_list: true,
        apply: |s, text| {
            let joins_paths = |path: &str| [":/", ";/", " /"].iter().any(|at| path.contains(at));
            if value::items(text).any(|path| !path.starts_with('/') || joins_paths(path)) {
                return Err("expected absolute paths, separated by commas".into());
            }
            s.shm_dirs = value::items(text).map(PathBuf::from).collect();
            Ok(())
        },
    },
    Setting {
        name: "UCX_POSIX_DIR",
        default: POSIX_DIR,
        doc: "Another directory replaces the default of `RUCX_SHM_DIRS`, so containers that share \
              it share memory. It holds only sockets, and needs no room.",
        is_list: false,
        apply: |s, text| {
            let directory = path::absolute(text).map_err(|error| error.to_string())?;
            if directory != Path::new(POSIX_DIR) && s.shm_dirs == Settings::default().shm_dirs {
                s.shm_dirs = vec![directory];
            }
            Ok(())
        },
    },
    Setting {
        name: "RUCX_ALLOW_PTRACE",
        default: "y",
        doc: "Who may attach to this process, where Yama keeps a local peer from cross-memory \
              attach: with y [the processes of its job](guarantees.md#trust), with all any process \
              of the user, and with n nobody.",
        is_list: false,
        apply: |s, text| {
            let is_all = text.eq_ignore_ascii_case("all");
            (s.allow_ptrace, s.allow_any_ptracer) = (is_all || value::boolean(text)?, is_all);
            Ok(())
        },
    },
    Setting {
        name: "RUCX_YIELD",
        default: "y",
        doc: "Whether, while busy local peers outnumber the online processors, every 64th idle \
              progress call in a row yields the processor, and senders are not asked to help copy.",
        is_list: false,
        apply: |s, text| value::boolean(text).map(|yields| s.yield_when_crowded = yields),
    },
    Setting {
        name: "RUCX_ASYNC_PROGRESS",
        default: "y",
        doc: "Whether transfers go on while the program makes no call. With `n`, a worker neither \
              does that nor asks it of its peers.",
        is_list: false,
        apply: |s, text| value::boolean(text).map(|is_on| s.async_progress = is_on),
    },
    Setting {
        name: "RUCX_UCX_PEERS",
        default: "n",
        doc: "Whether workers of stock UCX are reached by their addresses, over TCP. Anybody who can \
              connect to a worker can then send it messages, and access its mapped memory.",
        is_list: false,
        apply: |s, text| value::boolean(text).map(|is_on| s.ucx_peers = is_on),
    },
    Setting {
        name: "UCX_TCP_RX_SEG_SIZE",
        default: "64K",
        doc: "The longest frame that peers on stock UCX take. rucx sends them none over 64 KiB in any case.",
        is_list: false,
        apply: |s, text| {
            s.ucx_segment = value::size(text)?.finite(s.ucx_segment).unwrap_or(usize::MAX);
            Ok(())
        },
    },
    Setting {
        name: "UCX_CM_USE_ALL_DEVICES",
        default: "y",
        doc: "Must have the value that it has for a client or server on stock UCX. Between two processes \
              on rucx it does nothing, and UCX_NET_DEVICES chooses the devices.",
        is_list: false,
        apply: |s, text| value::boolean(text).map(|is_on| s.ucx_all_devices = is_on),
    },
    Setting {
        name: "RUCX_TCP_STREAMS",
        default: "4",
        doc: "The most TCP connections that large messages to another host spread over, 1 to 16.",
        is_list: false,
        apply: |s, text| {
            const MOST: u32 = 16;
            let count = value::count(text, 1..=MOST)?.finite(s.tcp_streams as u32);
            s.tcp_streams = count.unwrap_or(MOST) as usize;
            Ok(())
        },
    },
    Setting {
        name: "RUCX_CONNECT_TIMEOUT",
        default: "30s",
        doc: "How long a TCP address may take to accept a connection. A peer that has accepted one \
              and is stopped is waited for, with a warning after this time.",
        is_list: false,
        apply: |s, text| {
            s.connect_timeout = bounded(value::time(text)?, s.connect_timeout);
            Ok(())
        },
    },
    Setting {
        name: "UCX_TCP_SYN_CNT",
        default: "auto",
        doc: "How often a connection's first packet is repeated. The time that this takes, 7 s for \
              2, replaces the default of `RUCX_CONNECT_TIMEOUT`.",
        is_list: false,
        apply: |s, text| {
            if let value::Amount::Of(repeats) = value::count(text, 1..=127)?
                && s.connect_timeout == Settings::default().connect_timeout
            {
                // Linux doubles the wait after each, from one second to two minutes.
                let waits = (0..=repeats).map(|attempt| (1 << attempt.min(7)).min(120));
                s.connect_timeout = Duration::from_secs(waits.sum());
            }
            Ok(())
        },
    },
];

pub(super) fn find(name: &str) -> Option<&'static Setting> {
    let listed = |name| TABLE.iter().find(|setting| setting.name == name);
    listed(name).or_else(|| listed(verbs::listed_as(name)?))
}

/// A time that is safe to add to an `Instant`. A year is as good as for ever.
pub(super) fn bounded(time: value::Amount<Duration>, auto: Duration) -> Duration {
    time.finite(auto).unwrap_or(Duration::from_secs(365 * 24 * 3600))
}

fn socket_buffer(text: &str) -> Parsed<Option<usize>> {
    const MOST: usize = i32::MAX as usize;
    Ok(value::size(text)?.chosen(MOST).map(|size| size.min(MOST)))
}
