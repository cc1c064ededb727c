//! A finding for every transport that UCX has.

use std::{fs, io, path::Path};

use ucm::gpu::Vendor;
use ucs::config::Settings;

use super::{
    Finding, Status,
    probe::{self, Denial, KilledBySeccomp, Mode, SIZES},
};
use crate::install::Installation;

const ALLOW_ATTACH: &str = "allow process_vm_readv and process_vm_writev in the seccomp profile \
                            (Docker: --cap-add SYS_PTRACE)";

/// The transports that this version lacks, the hardware of each, and the file or non-empty
/// directory that shows its presence.
const ABSENT: &[(&str, &str, Option<&str>)] = &[
    ("srd", "an EFA adapter", Some("/sys/module/efa")),
    ("gga", "a BlueField adapter", None),
    ("gdr_copy", "a GDRCopy driver", Some("/dev/gdrdrv")),
    ("ze", "an Intel GPU", None),
    ("gaudi", "a Gaudi accelerator", None),
];

pub fn try_all(installation: &Installation, settings: &Settings) -> Vec<Finding> {
    let trials = [
        ("self", "self", Mode::Alone, "within a process"),
        ("posix", "posix", Mode::Pair, "between two processes"),
        ("sysv", "sysv", Mode::Pair, "between two processes"),
        ("cma", "posix,cma", Mode::Attach, "between two processes that can read each other"),
        ("tcp", "tcp", Mode::Pair, "between two processes on loopback"),
        ("rc", "rc_verbs", Mode::Pair, "between two processes through the adapter"),
        ("dc", "dc_mlx5", Mode::Pair, "between two processes through the adapter"),
        ("ud", "ud_verbs", Mode::Pair, "between two processes through the adapter"),
        ("ugni", "ugni", Mode::Pair, "between two processes through the adapter"),
    ];
    let tried = trials.into_iter().map(|(name, tls, mode, place)| {
        if let Some(finding) = probe::is_verbs(tls).then(|| without_adapter(name)).flatten() {
            return finding;
        }
        if let Some(finding) = (name == "ugni").then(without_ugni).flatten() {
            return finding;
        }
        let outcome = probe::trial(installation, mode, Some(tls));
        let stood_in = |outcome: &probe::Outcome| outcome.transports.iter().all(|own| own != tls);
        if name == "dc" && outcome.as_ref().is_ok_and(stood_in) {
            return without_dc();
        }
        match outcome.map(|outcome| outcome.denial) {
            Ok(None) => {
                let (small, large) = (SIZES[0], SIZES[1] >> 20);
                Finding::new(name, Status::Usable, format!("{small} B and {large} MiB {place}"))
            }
            Ok(Some(denial)) => explain(denial, &Restrictions::read(), settings.allow_ptrace),
            Err(error) if mode == Mode::Attach && error.is::<KilledBySeccomp>() => {
                Finding::new(name, Status::Error, error.to_string())
                    .fix(format!("{ALLOW_ATTACH}, or set UCX_TLS=^cma"))
            }
            Err(error) => Finding::new(name, Status::Error, format!("{error:#}"))
                .fix("mend what the message or a check below names"),
        }
    });
    tried
        .chain(["xpmem", "knem"].map(|name| single_copy(installation, name)))
        .chain([rdmacm()])
        .chain(Vendor::ALL.map(gpu))
        .chain(ABSENT.iter().map(|&(name, device, sign)| absent(name, device, sign)))
        .collect()
}

/// A transport that copies through a kernel module of its name.
fn single_copy(installation: &Installation, name: &'static str) -> Finding {
    let unavailable = |detail| Finding::new(name, Status::Unavailable, detail);
    if !shows(&format!("/dev/{name}")) {
        return unavailable(format!("it needs its kernel module, and there is no /dev/{name}"));
    }
    match probe::trial(installation, Mode::Pair, Some(&format!("posix,{name}"))) {
        Ok(outcome) if outcome.messages.is_empty() => {
            let size = SIZES[1] >> 20;
            let detail = format!("{size} MiB between two processes; UCX_TLS must name it");
            Finding::new(name, Status::Usable, detail)
        }
        Ok(outcome) => unavailable(outcome.messages[0].clone()).fix(format!(
            "let this user read and write /dev/{name}, and install what goes with the module"
        )),
        Err(error) => unavailable(format!("{error:#}")).fix(format!("keep {name} out of UCX_TLS")),
    }
}

/// `None` if this process can reach an RDMA adapter.
fn without_adapter(name: &'static str) -> Option<Finding> {
    let finding = |detail: &str| Finding::new(name, Status::Unavailable, detail.to_owned());
    match (shows("/dev/infiniband"), shows("/sys/class/infiniband")) {
        (true, _) => None,
        (false, false) => Some(finding("it needs an RDMA adapter, and none is here")),
        (false, true) => Some(
            finding("this machine has an RDMA adapter, but /dev/infiniband is missing")
                .fix("modprobe ib_uverbs (Docker: --device /dev/infiniband --ulimit memlock=-1)"),
        ),
    }
}

fn without_dc() -> Finding {
    // SAFETY: the library's constructors have no conditions.
    let (cause, fix) = match unsafe { libloading::Library::new("libmlx5.so.1") } {
        Ok(_) => ("no selected adapter has it", "UCX_TLS=dc UCX_LOG_LEVEL=diag tells why"),
        Err(_) => {
            ("libmlx5.so.1 is missing", "install rdma-core's providers, if the adapter is mlx5")
        }
    };
    Finding::new("dc", Status::Unavailable, format!("{cause}; rc does its work")).fix(fix)
}

/// `None` if this process has the transports and a launcher's credentials.
fn without_ugni() -> Option<Finding> {
    const NEEDS: &str = "ugni_smsg, ugni_udt and ugni_rdma need a Cray Gemini or Aries adapter";
    let finding = |detail| Finding::new("ugni", Status::Unavailable, detail);
    match (cfg!(feature = "ugni"), std::env::var_os("PMI_GNI_COOKIE"), shows("/dev/kgni0")) {
        (false, None, false) => Some(finding(format!(
            "{NEEDS}, and a rucx built by make FEATURES=ugni; neither is here"
        ))),
        (false, ..) => Some(
            finding("this is a Cray, but this rucx was built without uGNI".into())
                .fix("build it by make FEATURES=ugni, and name ugni in UCX_TLS"),
        ),
        (true, Some(_), _) => None,
        (true, None, true) => Some(
            finding("the adapter is here, but PMI_GNI_COOKIE is not set".into())
                .fix("start this by aprun or srun"),
        ),
        (true, None, false) => Some(finding(format!("{NEEDS}, and none is here"))),
    }
}

fn rdmacm() -> Finding {
    const NAME: &str = "rdmacm";
    // SAFETY: the library's constructors have no conditions.
    let load = || unsafe { libloading::Library::new("librdmacm.so.1") };
    let lacks = |what| {
        Finding::new(NAME, Status::Unavailable, format!("{what} is missing; listeners use TCP"))
    };
    without_adapter(NAME).unwrap_or_else(|| match (shows("/dev/infiniband/rdma_cm"), load()) {
        (false, _) => lacks("/dev/infiniband/rdma_cm").fix("modprobe rdma_ucm"),
        (true, Err(_)) => lacks("librdmacm.so.1").fix("install librdmacm"),
        (true, Ok(_)) => Finding::new(
            NAME,
            Status::Ok,
            "its library and device are here; no connection was tried".to_owned(),
        ),
    })
}

fn gpu(vendor: Vendor) -> Finding {
    let name = vendor.prefix();
    if !vendor.has_kernel_driver() {
        return Finding::new(
            name,
            Status::Unavailable,
            format!("it needs a {vendor} GPU, and none is here"),
        );
    }
    Vendor::enable([vendor]);
    match vendor.allocate(1, false) {
        Ok(_) => Finding::new(name, Status::Ok, "its runtime allocates memory; no transfer was tried".to_owned()),
        Err(error) => Finding::new(name, Status::Unavailable, format!("its driver is here, but: {error}"))
            .fix("install the vendor's runtime, and give this process the GPU (Docker: --gpus, --device)"),
    }
}

/// Whether there is such a file, or such a directory with something in it.
fn shows(sign: &str) -> bool {
    fs::read_dir(sign).map_or(Path::new(sign).exists(), |mut entries| entries.next().is_some())
}

/// What two local processes get with the user's own settings.
pub fn selection(installation: &Installation) -> Finding {
    const NAME: &str = "selection";
    match probe::trial(installation, Mode::Pair, None) {
        Ok(outcome) => {
            let chosen = format!("local peers use {}", outcome.transports.join(", "));
            let status = if outcome.messages.is_empty() { Status::Ok } else { Status::Warning };
            Finding::new(NAME, status, [vec![chosen], outcome.messages].concat().join("; "))
        }
        Err(error) => Finding::new(NAME, Status::Error, format!("{error:#}"))
            .fix("let UCX_TLS and UCX_NET_DEVICES leave a usable transport, or unset them"),
    }
}

fn absent(name: &'static str, device: &str, sign: Option<&str>) -> Finding {
    let finding =
        |more| Finding::new(name, Status::Unavailable, format!("not in this rucx; {more}"));
    match sign {
        None => finding(format!("it needs {device}")),
        Some(sign) if shows(sign) => {
            finding(format!("this machine has {device}")).fix("use stock UCX for jobs that need it")
        }
        Some(_) => finding(format!("it needs {device}, and none is here")),
    }
}

/// What the kernel says about limits on this process.
struct Restrictions {
    seccomp: bool,
    /// `kernel.yama.ptrace_scope`, or 0 without Yama.
    yama: u8,
}

impl Restrictions {
    fn read() -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        Self {
            seccomp: read("/proc/self/status").lines().any(|line| line == "Seccomp:\t2"),
            yama: read("/proc/sys/kernel/yama/ptrace_scope").trim().parse().unwrap_or(0),
        }
    }
}

fn explain(denial: Denial, restrictions: &Restrictions, allow_ptrace: bool) -> Finding {
    let Restrictions { seccomp, yama } = *restrictions;
    let (cause, fix) = match denial {
        Denial { even_to_itself: true, .. } if seccomp => ("a seccomp filter denies", ALLOW_ATTACH),
        Denial { even_to_itself: true, .. } => {
            ("the kernel lacks", "use a kernel with CONFIG_CROSS_MEMORY_ATTACH")
        }
        Denial { dumpable: false, .. } => (
            "the process is undumpable, which rules out",
            "make the program readable, with no setuid bit or file capability",
        ),
        _ if yama == 3 => ("Yama (ptrace_scope 3) denies", "boot with kernel.yama.ptrace_scope=1"),
        _ if yama == 2 => ("Yama (ptrace_scope 2) denies", "sysctl kernel.yama.ptrace_scope=1"),
        _ if yama == 1 && !allow_ptrace => (
            "Yama (ptrace_scope 1) denies",
            "set RUCX_ALLOW_PTRACE=y, or sysctl kernel.yama.ptrace_scope=0",
        ),
        _ => (
            "the kernel denies",
            "let the job's processes ptrace each other in the SELinux or AppArmor policy",
        ),
    };
    let error = io::Error::from_raw_os_error(denial.errno);
    let detail = format!("{cause} cross-memory attach: {error}; large messages go through posix");
    Finding::new("cma", Status::Unavailable, detail).fix(fix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_denial_is_blamed_on_what_can_cause_it() {
        // Denied to itself, dumpable, seccomp, Yama, RUCX_ALLOW_PTRACE, and the words expected.
        for (even_to_itself, dumpable, seccomp, yama, allow, words) in [
            (true, true, true, 1, false, "seccomp"),
            (true, true, false, 0, true, "CONFIG_CROSS_MEMORY_ATTACH"),
            (false, false, true, 1, true, "undumpable"),
            (false, true, true, 1, false, "RUCX_ALLOW_PTRACE=y"),
            (false, true, true, 2, true, "ptrace_scope 2"),
            (false, true, false, 3, true, "boot with"),
            (false, true, true, 1, true, "AppArmor"),
        ] {
            let denial = Denial { errno: libc::EPERM, even_to_itself, dumpable };
            let finding = explain(denial, &Restrictions { seccomp, yama }, allow);
            assert!(format!("{finding:?}").contains(words), "{finding:?} lacks {words}");
        }
    }
}
