use std::time::Duration;

use proptest::{prelude::*, test_runner::RngSeed};

use super::{machine::Machine, *};

fn survey(text: &str) -> Survey {
    let machine = Machine { vendor: "AMD", model: "Milan", product: "PowerEdge R6525".into() };
    let mut sources = Sources { machine: machine.into(), ..Sources::default() };
    sources.add_text(Path::new("ucx.conf"), text);
    Survey::new(sources, Some("MPI"))
}

#[track_caller]
fn settings(text: &str) -> Settings {
    let survey = survey(text);
    let remarks = [survey.errors, survey.warnings, survey.strangers].concat();
    assert!(remarks.is_empty(), "{remarks:?}");
    survey.config.settings
}

fn names(names: &[&str]) -> Vec<String> {
    names.iter().map(|&name| name.into()).collect()
}

fn printed(config: &Config, flags: u32) -> String {
    let mut text = String::new();
    config.print(&mut text, Some("title"), flags).unwrap();
    text
}

#[test]
fn every_setting_reaches_its_field() {
    let text = r"
        UCX_TLS=SM,\TCP
        UCX_NET_DEVICES=^Docker0,eth[1-2]x
        UCX_SHM_DEVICES=memory
        UCX_SELF_DEVICES=
        UCX_ACC_DEVICES=cuda
        UCX_WARN_INVALID_CONFIG=n
        UCX_TCP_AF_PRIO=inet6,inet
        UCX_TCP_BRIDGE_ENABLE=n
        UCX_TCP_USER_TIMEOUT=2s
        UCX_RNDV_THRESH=inter:inf,8k
        UCX_RNDV_SEND_NBR_THRESH=1M
        UCX_NT_BUFFER_TRANSFER_MIN=4k
        UCX_TCP_PORT_RANGE=2000-2010
        UCX_TCP_KEEPIDLE=1m
        UCX_TCP_KEEPINTVL=2500000.00us
        UCX_TCP_KEEPCNT=3
        UCX_TCP_SNDBUF=1.5M
        UCX_TCP_RCVBUF=inf
        UCX_MEM_EVENTS=y
        UCX_MEM_MMAP_HOOK_MODE=None
        UCX_RCACHE_ENABLE=n
        UCX_RCACHE_MAX_REGIONS=inf
        UCX_RCACHE_MAX_SIZE=1M
        UCX_PROTO_INFO=used
        RUCX_EAGER_BUDGET=0
        RUCX_SHM_DIRS=/a b, /c
        RUCX_ALLOW_PTRACE=off
        UCX_TCP_EP_BIND_SRC_ADDR=n
        RUCX_YIELD=n
        RUCX_ASYNC_PROGRESS=n
        RUCX_UCX_PEERS=y
        UCX_TCP_RX_SEG_SIZE=8k
        UCX_CM_USE_ALL_DEVICES=n
        RUCX_TCP_STREAMS=16
        RUCX_SILENCE_WARNING=inf
        RUCX_REPORT_DIR=/d
        UCX_HANDLE_ERRORS=bt,freeze
        RUCX_CONNECT_TIMEOUT=0.25";
    let expected = Settings {
        rdma: Default::default(),
        gpu: Default::default(),
        tls: AllowList::Only(names(&["sm", r"\tcp"])),
        net_devices: AllowList::Except(names(&["Docker0", "eth1x", "eth2x"])),
        shm_devices: AllowList::Only(names(&["memory"])),
        self_devices: AllowList::Only(Vec::new()),
        acc_devices: AllowList::Only(names(&["cuda"])),
        bad_values: BadValues::default(),
        warn_invalid: false,
        tcp_ip_versions: IpVersions::Prefer6,
        tcp_bridges: false,
        tcp_user_timeout: Some(2000),
        rndv_thresh_intra: Some(8192),
        rndv_thresh_inter: Some(usize::MAX),
        past_cache_from: Some(4096),
        tcp_port_range: Some(2000..=2010),
        tcp_keepidle: Some(Duration::from_secs(60)),
        tcp_keepintvl: Duration::from_millis(2500),
        tcp_keepcnt: 3,
        tcp_sndbuf: Some(3 << 19),
        tcp_rcvbuf: Some(i32::MAX as usize),
        proto_info: Some(true),
        rndv_send_nbr_thresh: 1 << 20,
        eager_budget: 0,
        shm_dirs: vec!["/a b".into(), "/c".into()],
        allow_ptrace: false,
        allow_any_ptracer: false,
        tcp_bind_source: Some(false),
        yield_when_crowded: false,
        async_progress: false,
        ucx_peers: true,
        ucx_segment: 8 << 10,
        ucx_all_devices: false,
        tcp_streams: 16,
        connect_timeout: Duration::from_millis(250),
        silence_warning: None,
        report_dir: Some("/d".into()),
        backtrace: true,
        wants_debugger: true,
        memory_hooks: false,
        rcache_enable: false,
        rcache_max_regions: usize::MAX,
        rcache_max_size: 1 << 20,
    };
    assert_eq!(settings(text), expected);
    assert_eq!(settings(&printed(&survey(text).config, u32::MAX)), expected);
}

#[test]
fn printed_defaults_are_the_defaults() {
    let text = printed(&Config::default(), PRINT_CONFIG | PRINT_HIDDEN);
    assert_eq!(settings(&text), Settings::default());
    assert_eq!(settings("UCX_TCP_KEEPIDLE=auto\nRUCX_TCP_STREAMS="), Settings::default());
}

#[test]
fn any_of_the_three_settings_turns_keepalive_off() {
    for off in ["KEEPIDLE=inf", "KEEPIDLE=off", "KEEPINTVL=inf", "KEEPCNT=INF"] {
        assert_eq!(settings(&format!("UCX_TCP_KEEPIDLE=5\nUCX_TCP_{off}")).tcp_keepidle, None);
    }
}

#[test]
fn files_as_people_write_them() {
    let clean = settings("UCX_TLS=sm,tcp\nUCX_RNDV_THRESH=65536");
    for text in [
        "\u{feff}UCX_TLS=sm,tcp\r\nUCX_RNDV_THRESH=64K\r\n",
        "UCX_TLS=sm,tcp\rUCX_RNDV_THRESH=64kb",
        "  ucx_tls = SM , TCP ,\n\tUCX_RNDV_THRESH\t:\u{a0}64 KiB",
        "export UCX_TLS=\"sm,tcp\" # it's fast\nUCX_RNDV_THRESH='64K' ; why",
        "UCX_TLS=\"sm\",\"tcp\"\nUCX_RNDV_THRESH=“Intra: 64K, inter:64K”",
        "; one\n[a]\nUCX_TLS=rc\nUCX_TLS=sm,tcp\n\n[b] # two\nUCX_RNDV_THRESH=0.0625M",
        "UCX_TLS=sm,tcp\n[AMD]\nCPU vendor=AMD\nUCX_BCOPY_BW=1GBs\n[all]\nUCX_RNDV_THRESH=64K",
        "UCX_TLS=sm,\n    tcp\nUCX_RNDV_THRESH=0x10000",
        "MPI_UCX_TLS=sm,tcp\nUCX_TLS=rc\nOSHMEM_UCX_TLS=ud\nUCX_RNDV_THRESH=64K",
    ] {
        assert_eq!(settings(text), clean, "{text:?}");
    }
}

#[test]
fn a_line_that_ucx_ignores_stops_nothing() {
    for line in [
        "export UCX_TLS=${UCX_TLS:-tcp}",
        "export UCX_RNDV_THRESH=bad",
        "ucx_ib_pkey=wrong",
        "[none]\nCPU vendor=none\n[other",
    ] {
        let mut sources = Sources::default();
        sources.add_text(Path::new("ucx.conf"), line);
        let survey = Survey::new(sources, None);
        assert!(survey.errors.is_empty() && survey.warnings.len() == 1, "{line}: {survey:?}");
        assert_eq!(survey.config.settings, Settings::default(), "{line}");
    }
    assert_eq!(settings("UCX_TCP_USER_TIMEOUT=0"), Settings::default());
}

/// The settings after one assignment in the environment, and what is said about it.
fn with(name: &str, value: &str) -> Survey {
    let given = Assignment { name: name.into(), value: value.into(), origin: Origin::Environment };
    Survey::new(Sources { assignments: vec![given], ..Sources::default() }, None)
}

#[track_caller]
fn assert_means(line: &str, meaning: &str, warnings: usize) {
    let (name, value) = line.split_once('=').unwrap();
    let survey = with(name, value);
    assert!(survey.errors.is_empty() && survey.warnings.len() == warnings, "{line}: {survey:?}");
    assert_eq!(survey.config.settings, settings(&format!("{name}={meaning}")), "{line}");
}

#[test]
fn a_value_whose_meaning_is_clear_has_it() {
    for (line, meaning) in [
        ("UCX_NET_DEVICES=lo,mlx5_3:1\nmlx5_4:1", "lo,mlx5_3:1,mlx5_4:1"),
        ("UCX_NET_DEVICES=a b;c", "a,b,c"),
        ("UCX_NET_DEVICES=^=mlx5_0:1", "^mlx5_0:1"),
        ("UCX_TLS=\"tcp", "tcp"),
        ("UCX_RNDV_THRESH=-1", "inf"),
        ("UCX_RNDV_THRESH=64kbytes", "64K"),
        ("UCX_TCP_KEEPIDLE=500msec", "0.5"),
        ("UCX_TCP_PORT_RANGE=4000:4100", "4000-4100"),
        ("UCX_IB_GID_INDEX=-1", "auto"),
        ("UCX_IB_TRAFFIC_CLASS=0x6a", "106"),
        ("UCX_IB_PKEY=32769", "0x8001"),
        ("UCX_RCACHE_MAX_REGIONS=-1", "inf"),
        ("UCX_MEM_MMAP_HOOK_MODE=n", "none"),
        ("UCX_PROTO_INFO=tag", "y"),
    ] {
        assert_means(line, meaning, 0);
    }
    assert_eq!(["WARNING", "none"].map(value::level), [Ok(Level::Warn), Ok(Level::Fatal)]);
}

#[test]
fn a_value_out_of_range_is_clamped_with_a_warning() {
    for (line, meaning) in [
        ("UCX_MAX_RNDV_RAILS=0", "1"),
        ("UCX_MAX_RNDV_RAILS=3,4", "3"),
        ("UCX_RC_RETRY_COUNT=255", "7"),
        ("UCX_IB_PATH_MTU=9000", "4096"),
        ("UCX_IB_PATH_MTU=1500", "1024"),
        ("UCX_TCP_KEEPIDLE=0", "1s"),
        ("UCX_TCP_PORT_RANGE=70000-60000", "60000-65535"),
        ("UCX_RNDV_THRESH=inter:-1K,4K", "intra:4K,inter:inf"),
        ("UCX_RNDV_THRESH=99999999999T", "inf"),
        ("UCX_RNDV_THRESH=8,192", "192"),
        ("UCX_TLS=^all", "all"),
        ("RUCX_TCP_STREAMS=17", "16"),
    ] {
        assert_means(line, meaning, 1);
    }
}

#[test]
fn lists_choose_devices() {
    let devices = ["eth0", "eth1", "docker0", "mlx5_0:1", "mlx5_1:1", "mlx5_10:1"];
    for (list, chosen) in [
        ("mlx5_1", "mlx5_1:1"),
        ("mlx5_[0,1]:1,eth0", "eth0 mlx5_0:1 mlx5_1:1"),
        ("^mlx5_*,^docker?", "eth0 eth1"),
        ("eth[0-4000000000]", "eth0 eth1"),
        ("eth*,^eth0", "eth1"),
    ] {
        let list = settings(&format!("UCX_NET_DEVICES={list}")).net_devices;
        let found: Vec<_> = devices.into_iter().filter(|name| list.allows_device(name)).collect();
        assert_eq!(found.join(" "), chosen, "{list}");
    }
}

#[test]
fn errors_name_the_line_and_the_cause() {
    for (line, cause) in [
        ("UCX_TLS=all,tcp", "alone"),
        ("UCX_RNDV_THRESH=8.192", "expected a size"),
        ("UCX_RNDV_THRESH=intar:1K", "did you mean intra?"),
        ("UCX_ZCOPY_THRESH=atuo", "did you mean auto?"),
        ("RUCX_ALLOW_PTRACE=flase", "did you mean false?"),
        ("RUCX_SHM_DIRS=/a:/b", "commas"),
        ("RUCX_SHM_DIRS=here", "absolute"),
        ("UCX_KEEPALIVE_INTERVAL=0", "above zero"),
        ("UCX_CM_USE_ALL_DEVICES=some", "yes or no"),
        ("UCX_SEG_SIZE=big", "expected a size"),
        ("UCX_PROTO_ENABLE=try", "yes or no"),
        ("UCX_RNDV_SCHEME=get_zcpy", "did you mean get_zcopy?"),
        ("UCX_BCOPY_BW=100", "bandwidth"),
        ("UCX_PROTO_OVERHEAD=single:5ns,multi:slow", "expected a time"),
        ("UCX_RNDV_FRAG_MEM_TYPES=host,gpu", "one of host"),
    ] {
        let Survey { errors, config, .. } = survey(&format!("# first\r\n{line}"));
        let [error] = &errors[..] else { panic!("{line}: {errors:?}") };
        assert!(error.contains("ucx.conf line 2") && error.contains(cause), "{error}");
        assert_eq!(config.settings, Settings::default());
    }
}

#[test]
fn a_bad_value_stops_only_the_transports_that_read_it() {
    for (name, stopped) in [
        ("UCX_IB_PKEY", "rc_verbs ud_verbs"),
        ("UCX_UD_TIMER_TICK", "ud_verbs"),
        ("UCX_RC_MLX5_TM_ENABLE", ""),
        ("UCX_CUDA_IPC_CACHE", "cuda_ipc"),
        ("UCX_TCP_SNDBUF", "tcp"),
        ("UCX_LOG_LEVEL", ""),
    ] {
        let Survey { config, errors, warnings, .. } = with(name, "zebra");
        assert!(errors.is_empty() && warnings.len() == 1, "{name}");
        let transports = ["posix", "tcp", "rc_verbs", "ud_verbs", "cuda_ipc"].into_iter();
        let found = transports.filter(|tl| config.settings.bad_values.of(tl).is_some());
        assert_eq!(found.collect::<Vec<_>>().join(" "), stopped, "{name}");
    }
}

#[test]
fn an_unreadable_line_is_skipped_with_one_warning() {
    for line in ["UCX_TLS tcp", "UCX TLS=tcp", "[open", "U\0C\0X\0", "=1", "Our settings"] {
        let survey = survey(&format!("UCX_SHM_DEVICES=a\r\n{line}\nUCX_SELF_DEVICES=b"));
        let [warning] = &survey.warnings[..] else { panic!("{line}: {survey:?}") };
        assert!(warning.starts_with("ucx.conf line 2 is skipped: "), "{warning}");
        assert_eq!(survey.config.settings, settings("UCX_SHM_DEVICES=a\nUCX_SELF_DEVICES=b"));
    }
}

#[test]
fn only_tuning_is_ignored_quietly() {
    for line in ["UCX_MODULES=^ib", "UCX_SRD_SL=3", "UCX_RDMA_CM_TIMEOUT=1", "UCX_IB_RCACHE=n"] {
        let warnings = survey(line).warnings;
        assert!(warnings[0].starts_with(&format!("{line} in ucx.conf line 1 has no effect")));
    }
    let quiet = "UCX_RC_VERBS_TIMEOUT=1000000.00us\nUCX_CM_USE_ALL_DEVICES=yes\nUCX_SEG_SIZE=1M";
    assert_eq!(settings(quiet), Settings::default());

    let ignored: Vec<_> = ignored::names().filter_map(|name| ignored::find(&name)).collect();
    for name in unmet::UNMET.iter().flat_map(|row| row.names.split(' ')) {
        assert!(ignored.iter().any(|it| unmet::is_named(it, name)), "{name} is no ignored setting");
    }
}

#[test]
fn verbs_transports_inherit_as_in_ucx() {
    use Verbs::*;
    let levels = |text: &str| {
        let settings = settings(&text.replace(' ', "\n"));
        [(Rc, false), (Rc, true), (Dc, true), (Ud, false), (Ud, true)]
            .map(|(family, is_mlx5)| settings.verbs(family, is_mlx5).sl)
    };
    assert_eq!(levels("UCX_IB_SL=1"), [1; 5]);
    assert_eq!(levels("UCX_RC_SL=2 UCX_IB_SL=1"), [2, 2, 2, 1, 1]);
    assert_eq!(levels("UCX_DC_MLX5_SL=3 UCX_DC_SL=2 UCX_UD_MLX5_SL=4"), [0, 0, 3, 4, 4]);
    assert_eq!(levels("UCX_IB_SL=1 UCX_RC_MLX5_SL=auto"), [0, 0, 1, 1, 1]);
    let both = "UCX_RC_VERBS_SL=5 UCX_RC_MLX5_SL=6";
    assert_eq!(levels(both), [5, 6, 0, 0, 0]);
    assert_eq!(levels(&format!("{both} UCX_TLS=rc_v,sm")), [5, 5, 0, 0, 0]);

    let survey = survey("UCX_RC_MLX5_RETRY_COUNT=15\nUCX_UD_MLX5_TIMEOUT=2m\nUCX_RC_TIMEOUT=2s");
    let [rc, ud] = [Rc, Ud].map(|family| survey.config.settings().verbs(family, true));
    assert_eq!((rc.retry_count, rc.rc_timeout), (7, Some(Duration::from_secs(2))));
    assert_eq!(ud.ud_timeout, Duration::from_secs(120));
    assert!(matches!(&survey.warnings[..], [only] if only.contains("is taken as 7")));
    assert!(printed(&survey.config, PRINT_CONFIG).contains("UCX_UD_MLX5_TIMEOUT=2m\n"));
}

#[test]
fn order_is_relaxed_on_the_processors_where_ucx_does() {
    let relaxed = |model| {
        [Written::Buffer, Written::GpuBuffer, Written::Region]
            .map(|written| rdma::gains_by_relaxed_order(model, written))
    };
    assert_eq!(relaxed("Genoa"), [true, true, false]);
    assert_eq!(relaxed("Emerald Rapids"), [false, true, false]);
    assert_eq!(relaxed("Icelake"), [false; 3]);
}

#[test]
fn ucxs_names_replace_the_defaults_of_rucxs_own() {
    let both = "UCX_POSIX_DIR=/job\nUCX_TCP_SYN_CNT=2";
    assert_eq!(settings(both), settings("RUCX_SHM_DIRS=/job\nRUCX_CONNECT_TIMEOUT=7"));
    let own = "RUCX_SHM_DIRS=/own\nRUCX_CONNECT_TIMEOUT=9";
    assert_eq!(settings(&format!("{own}\n{both}")), settings(own));
}

#[test]
fn misspelt_names_get_the_right_one() {
    for (wrong, right) in [
        ("UCX_TSL", "UCX_TLS"),
        ("UCX_NET_DEVICE", "UCX_NET_DEVICES"),
        ("UCX_RNDV_THRESHOLD", "UCX_RNDV_THRESH"),
        ("UCX_IB_GID_IDNEX", "UCX_IB_GID_INDEX"),
        ("UCX_EAGER_BUDGET", "RUCX_EAGER_BUDGET"),
        ("RUCX_TCP_STREAM", "RUCX_TCP_STREAMS"),
        ("RUCX_TLS", "UCX_TLS"),
        ("TLS", "UCX_TLS"),
        ("MPI_UCX_TSL", "MPI_UCX_TLS"),
    ] {
        let warning = format!("{wrong} in ucx.conf line 1 is not a setting; did you mean {right}?");
        assert_eq!(survey(&format!("{wrong}=1\n{wrong}=1")).strangers, [warning]);
    }
    assert_eq!(survey("UCX_ZEBRA=1").strangers, ["UCX_ZEBRA in ucx.conf line 1 is not a setting"]);
    assert_eq!(survey("RUCX_CLIENTS=/a\nRUCX_PREFIX=/b\nUCX_HOME=/c").strangers, [""; 0]);
}

#[test]
fn a_section_applies_where_its_conditions_hold() {
    for (conditions, applies) in [
        ("CPU vendor=amd", true),
        ("CPU vendor = AMD\nCPU model = Mil*", true),
        ("Product name=PowerEdge R6[0-9]*", true),
        ("CPU model=Grace\nCPU vendor=AMD\nstray line", false),
        ("Product name=PowerEdge", false),
    ] {
        let found = settings(&format!("[a]\n{conditions}\nUCX_TLS=tcp\n[b]\nUCX_SHM_DEVICES="));
        assert_eq!(found.tls != AllowList::All, applies, "{conditions}");
        assert_ne!(found.shm_devices, AllowList::All);
    }
}

#[test]
fn processors_have_ucxs_names() {
    for (cpuinfo, names) in [
        ("vendor_id\t: AuthenticAMD\ncpu family\t: 25\nmodel\t\t: 17", ("AMD", "Genoa")),
        ("vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 85", ("Intel", "Skylake")),
        ("vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 143", ("Intel", "unknown")),
        ("CPU implementer\t: 0x41\nCPU part\t: 0xd4f", ("Nvidia", "Grace")),
        ("", ("unknown", "unknown")),
    ] {
        assert_eq!(machine::processor(cpuinfo), names);
    }
}

#[test]
fn modify_takes_what_clients_pass_and_changes_nothing_on_error() {
    let mut config = Config::default();
    for (name, value) in [("ADDRESS_VERSION", "v2"), ("IB_PCI_RELAXED_ORDERING", "try")] {
        config.modify(name, value).unwrap();
    }
    config.modify("RNDV_THRESH", "inf").unwrap();
    config.modify("RUCX_TCP_STREAMS", "2").unwrap();
    assert_eq!(config.settings.rndv_thresh_inter, Some(usize::MAX));
    assert_eq!(config.settings.tcp_streams, 2);

    let before = printed(&config, u32::MAX);
    for (name, cause) in [
        ("UCX_TLS", "did you mean TLS?"),
        ("ZEBRA", "no setting 'ZEBRA'"),
        ("RNDV_THRESH", "expected a size"),
        ("MEMTYPE_CACHE", "expected yes, no or try"),
        ("LOG_FILE", "environment"),
    ] {
        let error = config.modify_for_context(name, "x").unwrap_err();
        assert_eq!(error.status(), Status::INVALID_PARAM);
        assert!(error.to_string().contains(cause), "{error}");
    }
    config.modify("IB_SL", "x").unwrap_err();
    config.modify_for_context("IB_SL", "x").unwrap();
    assert_eq!(printed(&config, u32::MAX), before);
}

/// UCXX reads the bare form into a dictionary, whose entries it may pass back.
#[test]
fn every_bare_line_is_a_setting_that_modify_takes() {
    let config = survey("UCX_SEG_SIZE=3M\nUCX_MEMTYPE_CACHE=n").config;
    let text = printed(&config, PRINT_CONFIG);
    for wanted in ["UCX_TLS=all", "UCX_SEG_SIZE=3M", "UCX_MEMTYPE_CACHE=n"] {
        assert_eq!(text.lines().filter(|&line| line == wanted).count(), 1, "{text}");
    }
    for line in text.lines() {
        let (name, value) = line[4..].split_once('=').unwrap();
        Config::default().modify(name, value).unwrap();
    }
}

/// `make docs` runs this with `WRITE_DOCS` set.
#[test]
fn the_manual_is_generated_from_the_tables() {
    const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md");
    let reference = TABLE.iter().map(|setting| {
        let default = format!("`{}` ", setting.default).replace("`` ", "");
        format!("| `{}` | {default}| {} |\n", setting.name, setting.doc)
    });
    let families = ignored::FAMILIES.iter().map(|family| {
        let prefixes: Vec<_> = family.prefixes.iter().map(|each| format!("`UCX_{each}`")).collect();
        let mut stems: Vec<_> = family.stems().map(|(stem, _)| stem).collect();
        stems.sort_unstable();
        format!("| {} | {} |\n", prefixes.join(", "), stems.join(", "))
    });
    let unmet = unmet::UNMET.iter().map(|row| {
        let quiet = row.quiet.split_whitespace().map(|value| format!("`{value}` "));
        let quiet = quiet.collect::<Vec<_>>().join("or ");
        format!("| {} | {quiet}| {} |\n", row.names.replace(' ', ", "), row.advice)
    });
    let written = std::fs::read_to_string(PATH).unwrap();
    let mut manual = written.clone();
    let tables: [(_, String); 3] = [
        ("| Name | Default | Meaning |\n|---|---|---|\n", reference.collect()),
        ("| Names | No warning for | What the warning says |\n|---|---|---|\n", unmet.collect()),
        ("| Prefixes | Names |\n|---|---|\n", families.collect()),
    ];
    for (heading, rows) in tables {
        let start = manual.find(heading).unwrap() + heading.len();
        let old = manual[start..].split_inclusive('\n').take_while(|line| line.starts_with('|'));
        manual.replace_range(start..start + old.map(str::len).sum::<usize>(), &rows);
    }
    if std::env::var_os("WRITE_DOCS").is_some() {
        return std::fs::write(PATH, manual).unwrap();
    }
    assert!(written == manual, "docs/settings.md is out of date; run `make docs`");
}

#[test]
fn an_empty_value_is_shown_as_the_default_unless_it_is_a_list() {
    let text = printed(&survey("UCX_TLS=\nUCX_TCP_KEEPIDLE=").config, PRINT_CONFIG);
    assert!(text.contains("UCX_TLS=\n") && text.contains("UCX_TCP_KEEPIDLE=10s\n"), "{text}");
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn decoration_changes_no_size(
        number in 0usize..1 << 20,
        (shift, unit) in prop_oneof![(Just(0), "[bB]?"), (Just(10), "[kK](i?[bB])?"), (Just(30), "[gG]B?")],
        space in "[ \t]{0,2}",
        quote in "['\"]?",
        end in "( [#;][ -~]{0,9})?\r?\n?",
    ) {
        let line = format!("{space}RUCX_EAGER_BUDGET{space}={space}{quote}{number}{space}{unit}{quote}{end}");
        prop_assert_eq!(settings(&line).eager_budget, number << shift);
    }

    #[test]
    fn a_list_reads_back_as_it_prints(
        names in prop::collection::vec("[b-z][a-zA-Z0-9_.:-]{0,8}", 0..5),
        except: bool,
    ) {
        let list = if except { AllowList::Except(names) } else { AllowList::Only(names) };
        prop_assert_eq!(settings(&format!("UCX_NET_DEVICES={list}")).net_devices, list);
    }

    #[test]
    fn no_text_panics(
        text in "((MPI_|R)?UCX_(TLS|RNDV_THRESH|TCP_KEEPIDLE|NET_DEVICES)=)?([-0-9e.,:^\\[\\]'\"# km\n]|intra|\\PC){0,16}",
    ) {
        fuzz(text.as_bytes());
    }
}
