//! The names of UCX 1.13 to 1.22 that have no effect here.
//!
//! UCX repeats most transport settings under several prefixes, so they are kept as families: each
//! of a family's prefixes, followed by each of its names.

use super::syntax::Syntax::{self, *};

pub(super) struct Family {
    pub prefixes: &'static [&'static str],
    groups: &'static [(Syntax, &'static str)],
}

const fn family(
    prefixes: &'static [&'static str],
    groups: &'static [(Syntax, &'static str)],
) -> Family {
    Family { prefixes, groups }
}

impl Family {
    /// Its names without a prefix.
    pub(super) fn stems(&self) -> impl Iterator<Item = (&'static str, Syntax)> {
        self.groups.iter().flat_map(|&(syntax, names)| names.split(' ').map(move |it| (it, syntax)))
    }
}

const MEMORY_TYPES: Syntax = List(&Word(
    "host cuda cuda-managed rocm rocm-managed rdma ze-host ze-device ze-managed gaudi unknown",
));

#[rustfmt::skip]
pub(super) static FAMILIES: &[Family] = &[
    // Protocols and process-wide services.
    family(&[""], &[
        (Switch, "ADAPTIVE_PROGRESS ADDRESS_DEBUG_INFO CONNECT_ALL_TO_ALL \
            FLUSH_WORKER_EPS GVA_MLOCK GVA_PREFETCH LOG_PRINT_ENABLE MEMTYPE_COPY_ENABLE \
            MPOOL_FIFO PREFER_OFFLOAD PROTO_EMULATION_ENABLE PROTO_ENABLE PROTO_REQUEST_RESET \
            REG_NONBLOCK_FALLBACK RMA_PPLN_ENABLE RNDV_PIPELINE_ERROR_HANDLING \
            RNDV_PIPELINE_SHM_ENABLE RNDV_PUT_FORCE_FLUSH SINGLE_NET_DEVICE UNIFIED_MODE \
            USE_MT_MUTEX VFS_ENABLE VFS_THREAD_AFFINITY WIREUP_VIA_AM_LANE"),
        (Ternary, "GVA_ENABLE MEMTYPE_CACHE PRINT_TRANSPORT_TABLES PROTO_INDIRECT_ID \
            RESOLVE_REMOTE_EP_ID TM_SW_RNDV"),
        (Count, "KEEPALIVE_NUM_EPS LISTENER_BACKLOG LOG_DATA_SIZE LOG_FILE_ROTATE \
            MAX_COMPONENT_MDS MAX_EAGER_LANES MAX_EAGER_RAILS MAX_HCA_PER_GPU MAX_PRIORITY_EPS \
            MAX_RMA_LANES MAX_RNDV_LANES MAX_WORKER_ADDRESS_NAME MAX_WORKER_NAME \
            NODE_LOCAL_ID NUM_PPN RCACHE_CHECK_PFN RECOVERY_RETRIES RKEY_MPOOL_MAX_MD \
            SELF_NUM_DEVICES"),
        (Real, "MULTI_LANE_MAX_RATIO MULTI_PATH_RATIO RNDV_PERF_DIFF"),
        (Size, "BCOPY_THRESH BUILTIN_MEMCPY_MAX BUILTIN_MEMCPY_MIN LOG_BUFFER LOG_FILE_SIZE \
            MEMTRACK_LIMIT MIN_RMA_CHUNK_SIZE MIN_RNDV_CHUNK_SIZE PROFILE_LOG_SIZE \
            RCACHE_STAT_MAX RCACHE_STAT_MIN RKEY_PTR_SEG_SIZE RMA_ZCOPY_MAX_SEG_SIZE \
            RNDV_ALIGN_THRESH RNDV_MEMTYPE_DIRECT_SIZE RNDV_PIPELINE_SEND_THRESH \
            RNDV_THRESH_FALLBACK TM_FORCE_THRESH TM_MAX_BB_SIZE TM_THRESH"),
        (Time, "DYNAMIC_TL_PROGRESS_FACTOR DYNAMIC_TL_SWITCH_INTERVAL"),
        (Bandwidth, "BCOPY_BW"),
        (AllowList, "MODULES PROTOS"),
        (Keyed(&Bandwidth), "DISTANCE_BW"),
        (Keyed(&Time), "DISTANCE_LAT PROTO_OVERHEAD"),
        (Level, "LOG_LEVEL_TRIGGER MODULE_LOG_LEVEL"),
        (List(&Size), "RX_MPOOL_SIZES"),
        (List(&Word("accum log")), "PROFILE_MODE"),
        (List(&Word("no_imm_cmpl fast_cmpl force_imm_cmpl multi_send")), "EXTRA_OP_ATTR_FLAGS"),
        (MEMORY_TYPES, "MEMTYPE_REG_WHOLE_ALLOC_TYPES REG_NONBLOCK_MEM_TYPES RNDV_FRAG_MEM_TYPE \
            RNDV_FRAG_MEM_TYPES"),
        (Word("auto get_zcopy put_zcopy get_ppln put_ppln am rkey_ptr"), "RNDV_SCHEME"),
        (Word("auto weak strong ep_based"), "FENCE_MODE"),
        (Word("full agg summary"), "STATS_FORMAT"),
        (Word("v1 v2"), "ADDRESS_VERSION SA_DATA_VERSION"),
        (List(&Allocator), "ALLOC_PRIO"),
        (Keyed(&Count), "RNDV_FRAG_ALLOC_COUNT"),
        (Keyed(&Size), "RNDV_FRAG_SIZE"),
        (Signal, "ASYNC_SIGNO DEBUG_SIGNO"),
        (List(&Signal), "ERROR_SIGNALS"),
        (Any, "ASYNC_MAX_EVENTS ERROR_MAIL_FOOTER ERROR_MAIL_TO GDB_COMMAND LOG_FILE_FILTER \
            MEMTRACK_DEST MODULE_DIR PLUGIN_PATH PROFILE_FILE PROTO_INFO_DIR \
            RNDV_PIPELINE_SHM_CUDA_STAGING_FORCE SELECT_DISTANCE_MD SOCKADDR_AUX_TLS STATS_DEST \
            STATS_FILTER STATS_TRIGGER TOPO_PRIO VFS_SOCK_PATH"),
    ]),
    family(&["MEM_"], &[
        (Switch, "BISTRO_FORCE_FAR_JUMP DLOPEN_PROCESS_RPATH DYNAMIC_MMAP_THRESH MALLOC_HOOKS \
            MALLOC_RELOC"),
        (Size, "ALLOC_ALIGN"),
        (Time, "BISTRO_GRACE_DURATION"),
        (Level, "LOG_LEVEL"),
        (List(&Word("none reloc bistro")), "CUDA_HOOK_MODE"),
        (Word("none lazy now"), "MODULE_UNLOAD_PREVENT_MODE"),
        (Any, "CUDA_RELOC"),
    ]),
    // Every transport.
    family(&["", "SELF_", "SM_", "MM_", "POSIX_", "SYSV_", "XPMEM_", "SCOPY_", "CMA_", "KNEM_",
             "TCP_", "IB_", "RC_", "RC_VERBS_", "RC_MLX5_", "RC_GDA_", "DC_", "DC_MLX5_", "UD_",
             "UD_VERBS_", "UD_MLX5_", "GGA_", "GGA_MLX5_", "SRD_", "CUDA_COPY_", "CUDA_IPC_",
             "GDR_COPY_", "ROCM_COPY_", "ROCM_IPC_", "ROCM_GDR_", "ZE_COPY_", "GAUDI_GDR_",
             "UGNI_", "UGNI_RDMA_", "UGNI_SMSG_", "UGNI_UDT_"], &[
        (Count, "MAX_NUM_EPS RX_BUFS_GROW RX_MAX_BUFS TX_BUFS_GROW TX_MAX_BUFS"),
        (Real, "RX_GROW_FACTOR TX_GROW_FACTOR"),
        (Size, "SEG_SIZE RX_MAX_CHUNK_SIZE TX_MAX_CHUNK_SIZE"),
        (Level, "FAILURE"),
        (List(&Word("thp md heap mmap huge")), "ALLOC"),
        (Any, "MAX_BCOPY MAX_SHORT"),
    ]),
    family(&["", "IB_", "KNEM_", "GDR_COPY_", "ROCM_COPY_"], &[
        (Switch, "RCACHE_PURGE_ON_FORK"),
        (Ternary, "RCACHE"),
        (Count, "RCACHE_ADDR_ALIGN RCACHE_MEM_PRIO"),
        (Size, "RCACHE_MAX_UNRELEASED"),
        (Time, "RCACHE_OVERHEAD"),
    ]),
    family(&["IB_", "KNEM_", "GDR_COPY_", "ROCM_COPY_"], &[
        (Count, "RCACHE_MAX_REGIONS"),
        (Size, "RCACHE_MAX_SIZE"),
    ]),
    // Shared memory.
    family(&["SM_", "MM_", "POSIX_", "SYSV_", "XPMEM_"], &[
        (Switch, "ERROR_HANDLING USE_PROC_LINK"),
        (Ternary, "FIFO_HUGETLB HUGETLB_MODE"),
        (Count, "FIFO_ELEM_SIZE FIFO_MAX_POLL FIFO_SIZE"),
        (Real, "FIFO_RELEASE_FACTOR"),
        (Size, "SHM_MIN_SIZE"),
        (Bandwidth, "BW"),
        (Keyed(&Time), "RECV_OVERHEAD SEND_OVERHEAD"),
    ]),
    family(&["SCOPY_", "CMA_", "KNEM_"], &[
        (Switch, "MEMORY_INVALIDATE"),
        (Count, "MAX_IOV TX_QUOTA"),
        (Bandwidth, "BW"),
    ]),
    // Sockets.
    family(&["TCP_"], &[
        (Switch, "CONN_NB NODELAY PREFER_DEFAULT PUT_ENABLE"),
        (Count, "MAX_CONN_RETRIES MAX_IOV MAX_POLL"),
        (Size, "RX_SEG_SIZE SENDV_THRESH TX_SEG_SIZE"),
        (Bandwidth, "MAX_BW"),
    ]),
    family(&["CM_", "TCP_CM_", "RDMA_CM_"], &[
        (Switch, "REUSEADDR"),
        (Ternary, "RESERVED_QPN"),
        (Count, "SYN_CNT"),
        (Size, "PRIV_DATA_LEN RCVBUF SNDBUF"),
        (Time, "TIMEOUT USER_TIMEOUT"),
        (Level, "FAILURE"),
        (Any, "SOURCE_ADDRESS"),
    ]),
    // InfiniBand, RoCE and EFA.
    family(&["IB_", "GGA_"], &[
        (Switch, "ASYNC_EVENTS DIRECT_NIC ETH_PAUSE_ON GDA_RETAIN_INACTIVE_CTX INDIRECT_ATOMIC \
            ODP_PREFETCH PREFER_NEAREST_DEVICE REG_MT_BIND XGVMI_UMR_ENABLE"),
        (Ternary, "FORK_INIT GDA_DMABUF_ENABLE GPU_DIRECT_RDMA MLX5_DEVX MLX5_DV \
            PCI_RELAXED_ORDERING"),
        (Count, "GDA_MAX_HCA_PER_GPU GID_INDEX MAX_IDLE_RKEY_COUNT REG_RETRY_CNT \
            SMKEY_BLOCK_SIZE"),
        (Size, "REG_MT_CHUNK REG_MT_THRESH"),
        (Time, "MEM_REG_GROWTH MEM_REG_OVERHEAD"),
        (MEMORY_TYPES, "ODP_MEM_TYPES"),
        (Any, "DEVICE_SPECS GDA_MAX_SYS_LATENCY MAX_INLINE_KLM_LIST MLX5_DEVX_OBJECTS \
            ODP_MAX_SIZE ODP_NUMA_POLICY PCI_BW REG_METHODS SUBNET_PREFIX"),
    ]),
    family(&["IB_", "RC_", "RC_VERBS_", "RC_MLX5_", "RC_GDA_", "DC_", "DC_MLX5_", "UD_",
             "UD_VERBS_", "UD_MLX5_", "GGA_", "GGA_MLX5_", "SRD_"], &[
        (Switch, "COMPACT_AV FLID_ROUTE IS_GLOBAL ROCE_LOCAL_SUBNET RX_CQE_ZIP_ENABLE \
            TX_CQE_ZIP_ENABLE"),
        (Ternary, "AR_ENABLE"),
        (Count, "COUNTER_SET_ID DM_COUNT HOP_LIMIT NUM_PATHS REVERSE_SL ROCE_PATH_FACTOR \
            ROCE_SUBNET_PREFIX_LEN RX_MAX_BATCH RX_MAX_POLL RX_QUEUE_LEN RX_QUEUE_LEN_INIT SL \
            TRAFFIC_CLASS TX_MAX_BATCH TX_MAX_POLL TX_MIN_SGE TX_QUEUE_LEN"),
        (Size, "DM_SIZE RX_INLINE TX_INLINE_RESP TX_MIN_INLINE"),
        (Time, "TIMEOUT"),
        (AllowList, "ROCE_SUBNETS"),
        (Keyed(&Time), "SEND_OVERHEAD"),
        (Any, "ADDR_TYPE CQE_ZIPPING_ENABLE LID_PATH_BITS MMIO_MODE PATH_MTU PKEY \
            RESOURCE_DOMAIN ROCE_REACHABILITY_MODE RX_EVENT_MOD_COUNT RX_EVENT_MOD_PERIOD \
            TX_EVENT_MOD_COUNT TX_EVENT_MOD_PERIOD"),
    ]),
    family(&["RC_", "RC_VERBS_", "RC_MLX5_", "RC_GDA_", "DC_", "DC_MLX5_", "GGA_", "GGA_MLX5_"], &[
        (Switch, "FC_ENABLE TM_ENABLE TX_POLL_ALWAYS"),
        (Ternary, "DDP_ENABLE TM_MP_SRQ_ENABLE"),
        (Count, "ECE EXP_BACKOFF FC_WND_SIZE LOG_ACK_REQ_FREQ MAX_RD_ATOMIC RETRY_COUNT \
            RNR_RETRY_COUNT TM_LIST_SIZE TM_MP_NUM_STRIDES TX_CQ_LEN TX_CQ_MODERATION TX_MAX_BB \
            TX_MAX_WR"),
        (Real, "FC_HARD_THRESH FC_SOFT_THRESH"),
        (Size, "MAX_AM_HDR MAX_GET_ZCOPY TM_MAX_BCOPY TM_SEG_SIZE TX_NUM_GET_BYTES"),
        (Time, "RNR_TIMEOUT"),
        (Any, "FENCE FLUSH_MODE OOO_RW SRQ_TOPO TX_NUM_GET_OPS"),
    ]),
    family(&["RC_GDA_"], &[
        (Count, "NUM_CHANNELS NUM_PRE_ALLOC_EPS"),
        (Any, "EP_ALLOC_MODE"),
    ]),
    family(&["DC_", "DC_MLX5_"], &[
        (Ternary, "DCI_FULL_HANDSHAKE DCT_FULL_HANDSHAKE LAG_PORT_AFFINITY"),
        (Count, "DCIS_INITIAL_CAPACITY NUM_DCI NUM_DCI_CHANNELS QUOTA RAND_DCI_SEED"),
        (Time, "FC_HARD_REQ_TIMEOUT"),
        (Any, "DCI_KA_FULL_HANDSHAKE DCT_PORT_AFFINITY FULL_HANDSHAKE_LATENCY TX_POLICY"),
    ]),
    family(&["UD_", "UD_VERBS_", "UD_MLX5_"], &[
        (Switch, "ETH_DGID_CHECK"),
        (Count, "MAX_WINDOW RX_ASYNC_MAX_POLL"),
        (Real, "TIMER_BACKOFF"),
        (Time, "ASYNC_TIMER_TICK LINGER_TIMEOUT MIN_POKE_TIME TIMER_TICK"),
    ]),
    // Accelerators.
    family(&["CUDA_COPY_"], &[
        (Switch, "RETAIN_PRIMARY_CTX"),
        (Ternary, "DMABUF ENABLE_FABRIC REG_WHOLE_ALLOC"),
        (Count, "MAX_EVENTS MAX_POLL"),
        (Real, "MAX_REG_RATIO"),
        (Keyed(&Bandwidth), "BW"),
        (MEMORY_TYPES, "ASYNC_MEM_TYPE"),
        (Any, "PREF_LOC"),
    ]),
    family(&["CUDA_IPC_"], &[
        (Ternary, "ENABLE_GET_ZCOPY"),
        (Count, "MAX_EVENTS MAX_POLL MAX_STREAMS"),
        (Time, "LAT OVERHEAD"),
        (Bandwidth, "BW"),
        (Any, "ENABLE_SAME_PROCESS"),
    ]),
    family(&["GDR_COPY_"], &[
        (Switch, "SHARED_MD"),
        (Ternary, "USE_PCIE"),
        (Time, "MEM_REG_GROWTH MEM_REG_OVERHEAD"),
        (Keyed(&Bandwidth), "BW"),
        (Keyed(&Time), "LAT"),
    ]),
    family(&["ROCM_COPY_", "ROCM_IPC_"], &[
        (Switch, "CACHE_IPC_HANDLES ENABLE_ASYNC_ZCOPY"),
        (Ternary, "DMABUF"),
        (Count, "SIGPOOL_MAX_ELEMS"),
        (Size, "D2H_THRESH H2D_THRESH MIN_ZCOPY"),
        (Time, "LAT"),
    ]),
    family(&["ZE_COPY_"], &[
        (Count, "DEVICE_ORDINAL"),
    ]),
    family(&["GAUDI_GDR_"], &[
        (Count, "DEVICE_ID"),
    ]),
];

/// Ignored settings that are printed even when unset, with UCX's defaults. UCXX makes a
/// dictionary of the printed settings, and Dask drops or rejects an option that is not in it.
pub(super) static PRINTED: &[(&str, &str)] = &[
    ("UCX_PROTO_ENABLE", "y"),
    ("UCX_RNDV_SCHEME", "auto"),
    ("UCX_RNDV_FRAG_MEM_TYPES", "host,cuda"),
    ("UCX_SEG_SIZE", "8K"),
];

pub(super) struct Ignored {
    pub prefix: &'static str,
    pub stem: &'static str,
    pub syntax: Syntax,
}

/// The setting of this name, with its `UCX_`. A family may have a member that has effect.
pub(super) fn find(name: &str) -> Option<Ignored> {
    let name = name.strip_prefix("UCX_").filter(|_| super::settings::find(name).is_none())?;
    FAMILIES.iter().find_map(|family| {
        family.prefixes.iter().find_map(|&prefix| {
            let rest = name.strip_prefix(prefix)?;
            let (stem, syntax) = family.stems().find(|&(stem, _)| stem == rest)?;
            Some(Ignored { prefix, stem, syntax })
        })
    })
}

/// Every name of UCX's that is accepted and does nothing.
pub fn names() -> impl Iterator<Item = String> {
    FAMILIES.iter().flat_map(|family| {
        let names = |prefix| family.stems().map(move |(stem, _)| format!("UCX_{prefix}{stem}"));
        family.prefixes.iter().flat_map(names)
    })
}
