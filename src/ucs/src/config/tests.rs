use std::time::Duration;

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

fn survey(text: &str) -> Survey {
    let mut sources = Sources::default();
    sources.add_text(Path::new("ucx.conf"), text);
    Survey::new(sources, Some("MPI"))
}

#[track_caller]
fn settings(text: &str) -> Settings {
    let survey = survey(text);
    assert!(survey.errors.is_empty() && survey.warnings.is_empty(), "{survey:?}");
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
        UCX_RNDV_THRESH=inter:inf,8k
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
        RUCX_YIELD=n
        RUCX_TCP_STREAMS=16
        RUCX_CONNECT_TIMEOUT=0.25";
    let expected = Settings {
        rdma: Default::default(),
        gpu: Default::default(),
        tls: AllowList::Only(names(&["sm", r"\tcp"])),
        net_devices: AllowList::Except(names(&["Docker0", "eth1x", "eth2x"])),
        shm_devices: AllowList::Only(names(&["memory"])),
        self_devices: AllowList::Only(Vec::new()),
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
        eager_budget: 0,
        shm_dirs: vec!["/a b".into(), "/c".into()],
        allow_ptrace: false,
        yield_when_crowded: false,
        tcp_streams: 16,
        connect_timeout: Duration::from_millis(250),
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
        "MPI_UCX_TLS=sm,tcp\nUCX_TLS=rc\nOSHMEM_UCX_TLS=ud\nUCX_RNDV_THRESH=64K",
    ] {
        assert_eq!(settings(text), clean, "{text:?}");
    }
}

#[test]
fn errors_name_the_line_and_the_cause() {
    for (line, cause) in [
        ("UCX_TLS tcp", "expected NAME=VALUE"),
        ("UCX TLS=tcp", "is not a name"),
        ("[open", "expected ']'"),
        ("U\0C\0X\0", "UTF-8"),
        ("UCX_TLS=sm tcp", "commas"),
        ("UCX_TLS=sm,^tcp", "'^' goes before"),
        ("UCX_TLS=all,tcp", "alone"),
        ("UCX_TLS=\"tcp", "cannot be part of a name"),
        ("UCX_NET_DEVICES=eth[0-4000000000]", "at most 1024"),
        ("UCX_RNDV_THRESH=8,192", "without separators"),
        ("UCX_RNDV_THRESH=8.192", "expected a size"),
        ("UCX_RNDV_THRESH=-1K", "expected a size"),
        ("UCX_RNDV_THRESH=99999999999T", "expected a size"),
        ("UCX_RNDV_THRESH=infinity", "did you mean inf?"),
        ("UCX_RNDV_THRESH=intar:1K", "did you mean intra?"),
        ("UCX_TCP_SNDBUF=atuo", "did you mean auto?"),
        ("UCX_TCP_PORT_RANGE=9-3", "rising"),
        ("UCX_TCP_PORT_RANGE=70000", "a port"),
        ("UCX_TCP_KEEPIDLE=0", "above zero"),
        ("UCX_LOG_LEVEL=warning", "did you mean WARN?"),
        ("RUCX_ALLOW_PTRACE=flase", "did you mean false?"),
        ("RUCX_TCP_STREAMS=17", "from 1 to 16"),
        ("RUCX_SHM_DIRS=/a:/b", "commas"),
        ("RUCX_SHM_DIRS=here", "absolute"),
    ] {
        let Survey { errors, config, .. } = survey(&format!("# first\r\n{line}"));
        let [error] = &errors[..] else { panic!("{line}: {errors:?}") };
        assert!(error.contains("ucx.conf line 2") && error.contains(cause), "{error}");
        assert_eq!(config.settings, Settings::default());
    }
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
        assert_eq!(survey(&format!("{wrong}=1\n{wrong}=1")).warnings, [warning]);
    }
    assert_eq!(survey("UCX_ZEBRA=1").warnings, ["UCX_ZEBRA in ucx.conf line 1 is not a setting"]);
    assert_eq!(survey("RUCX_CLIENTS=/a\nRUCX_PREFIX=/b\nUCX_HOME=/c").warnings, [""; 0]);
}

#[test]
fn a_setting_in_a_hardware_section_is_not_dropped_silently() {
    let survey = survey("[Grace]\nCPU model=Grace\nUCX_TLS=tcp");
    assert_eq!(survey.config.settings, Settings::default());
    assert!(survey.warnings[0].contains("UCX_TLS in ucx.conf line 3 is not applied"));
}

#[test]
fn modify_takes_what_clients_pass_and_changes_nothing_on_error() {
    let mut config = Config::default();
    for name in ["ADDRESS_VERSION", "IB_PCI_RELAXED_ORDERING", "RC_GDA_NUM_CHANNELS", "SEG_SIZE"] {
        config.modify(name, "any").unwrap();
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
        ("LOG_FILE", "environment"),
    ] {
        let error = config.modify(name, "x").unwrap_err();
        assert_eq!(error.status(), Status::INVALID_PARAM);
        assert!(error.to_string().contains(cause), "{error}");
    }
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
        format!("| {} | {} |\n", prefixes.join(", "), family.names.replace(' ', ", "))
    });
    let written = std::fs::read_to_string(PATH).unwrap();
    let mut manual = written.clone();
    let tables: [(_, String); 2] = [
        ("| Name | Default | Meaning |\n|---|---|---|\n", reference.collect()),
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
