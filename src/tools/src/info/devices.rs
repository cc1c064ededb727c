//! `ucx_info -d`. People's scripts read its labels, so they are UCX's.

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};
use ucm::gpu::Vendor;
use ucs::config::format_size;

use super::Section;
use crate::api::{
    Api,
    types::*,
    uct::{self, Domain, Transport},
};

const MEGABYTE: f64 = (1 << 20) as f64;

/// Facts, as labelled lines and as the members of a JSON object.
#[derive(Default)]
struct Facts {
    text: String,
    members: Map<String, Value>,
}

impl Facts {
    fn add(&mut self, label: &str, shown: impl std::fmt::Display, value: impl Into<Value>) {
        self.text += &format!("# {label:>20}: {shown}\n");
        self.members.insert(label.replace(' ', "_"), value.into());
    }

    fn bytes(&mut self, label: &str, count: usize) {
        self.add(label, format!("{count} bytes"), count);
    }

    /// A range of lengths, with the most parts of a scatter-gather list.
    fn limit(&mut self, label: &str, least: usize, most: usize, parts: Option<usize>) {
        let range = match (least, most) {
            (0, usize::MAX) => "unlimited".into(),
            (0, _) => format!("<= {}", format_size(most)),
            (_, usize::MAX) => format!(">= {}", format_size(least)),
            _ => format!("{}..{}", format_size(least), format_size(most)),
        };
        let list = parts.map(|parts| format!(", up to {parts} iov")).unwrap_or_default();
        let mut value = json!({ "min": least, "max": (most != usize::MAX).then_some(most) });
        parts.inspect(|&parts| value["max_iov"] = parts.into());
        self.add(label, range + &list, value);
    }

    /// The names whose bits are among `flags`.
    fn names(&mut self, label: &str, flags: u64, names: &[(u64, &str)]) {
        let names: Vec<_> = names.iter().filter(|(bit, _)| flags & bit != 0).map(|x| x.1).collect();
        self.add(label, if names.is_empty() { "none".into() } else { names.join(", ") }, names);
    }
}

pub fn section(api: &Api, only: Option<&str>) -> Result<Section> {
    let (mut text, mut domains, mut managers) = (String::new(), Vec::new(), Vec::new());
    for component in uct::survey(api, only)? {
        for (name, domain) in component.domains {
            let mut facts = match domain {
                Ok(domain) if only.is_some() && domain.transports.is_empty() => continue,
                Ok(domain) => domain_facts(&name, &component.name, &domain),
                Err(_) if only.is_some() => continue,
                Err(error) => failure(&format!("memory domain {name}"), &error),
            };
            facts.members.insert("name".into(), name.into());
            facts.members.insert("component".into(), component.name.as_str().into());
            text += &facts.text;
            domains.push(facts.members);
        }
        let name = component.name;
        let mut facts = match component.manager {
            None => continue,
            Some(Err(error)) => failure(&format!("connection manager {name}"), &error),
            Some(Ok(most)) => Facts {
                text: format!(
                    "#\n# Connection manager: {name}\n#      max_conn_priv: {most} bytes\n"
                ),
                members: Map::from_iter([("max_conn_priv".into(), most.into())]),
            },
        };
        facts.members.insert("name".into(), name.into());
        text += &facts.text;
        managers.push(facts.members);
    }
    let gpus: Vec<_> = (Vendor::ALL.into_iter().filter(|vendor| vendor.has_kernel_driver()))
        .flat_map(|vendor| ["copy", "ipc"].map(|way| format!("{}_{way}", vendor.prefix())))
        .filter(|name| only.is_none_or(|only| only == name))
        .collect();
    for name in &gpus {
        text +=
            &format!("#\n#      Transport: {name}\n#           Type: accelerator, for UCP only\n");
    }
    if let Some(name) = only {
        ensure!(
            !domains.is_empty() || !gpus.is_empty(),
            "this machine has no transport '{name}'; -d alone lists them"
        );
    }
    let json = json!({ "memory_domains": domains, "connection_managers": managers, "gpu_transports": gpus });
    Ok(Section { key: "devices", text, json })
}

fn failure(what: &str, error: &anyhow::Error) -> Facts {
    Facts {
        text: format!("# < failed to open {what} >\n"),
        members: Map::from_iter([("error".into(), error.to_string().into())]),
    }
}

fn domain_facts(name: &str, component: &str, Domain { attr, transports }: &Domain) -> Facts {
    let text = format!("#\n# Memory domain: {name}\n#     Component: {component}\n");
    let (mut facts, cap) = (Facts { text, ..Facts::default() }, &attr.cap);
    let has = |flag| cap.flags & flag != 0;
    if has(UCT_MD_FLAG_ALLOC) {
        facts.limit("allocate", 0, cap.max_alloc as usize, None);
    }
    if has(UCT_MD_FLAG_REG) {
        facts.limit("register", 0, cap.max_reg, None);
        facts.text.pop();
        facts.text += &format!(", cost: {:.0} nsec\n", attr.reg_cost.c * 1e9);
    }
    if has(UCT_MD_FLAG_NEED_RKEY) {
        facts.bytes("remote key", attr.rkey_packed_size);
    }
    for (flag, key, line) in [
        (UCT_MD_FLAG_NEED_MEMH, "needs_memh", "local memory handle is required for zcopy"),
        (UCT_MD_FLAG_RKEY_PTR, "rkey_ptr", "rkey_ptr is supported"),
        (UCT_MD_FLAG_INVALIDATE, "invalidation", "memory invalidation is supported"),
    ] {
        facts.text.extend(has(flag).then(|| format!("#           {line}\n")));
        facts.members.insert(key.into(), has(flag).into());
    }
    let uses = [
        ("access", cap.access_mem_types),
        ("alloc", cap.alloc_mem_types),
        ("reg", cap.reg_mem_types),
        ("detect", cap.detect_mem_types),
    ];
    let (mut shown, mut kinds) = (Vec::new(), Map::new());
    for (bit, kind) in ["host", "cuda", "cuda-managed", "rocm", "rocm-managed"].iter().enumerate() {
        let uses: Vec<_> = uses.iter().filter(|x| x.1 >> bit & 1 != 0).map(|x| x.0).collect();
        if !uses.is_empty() {
            shown.push(format!("{kind} ({})", uses.join(",")));
            kinds.insert(kind.to_string(), uses.into());
        }
    }
    facts.add("memory types", shown.join(", "), kinds);
    if transports.is_empty() {
        facts.text += "#   < no supported devices found >\n";
    }
    let transports = transports.iter().map(transport_facts).map(|Facts { text, members }| {
        facts.text += &text;
        Value::Object(members)
    });
    let transports = transports.collect();
    facts.members.insert("transports".into(), transports);
    facts
}

fn transport_facts(Transport { name, device, kind, attr }: &Transport) -> Facts {
    let kind = match *kind {
        UCT_DEVICE_TYPE_NET => "network",
        UCT_DEVICE_TYPE_SHM => "intra-node",
        UCT_DEVICE_TYPE_ACC => "accelerator",
        _ => "loopback",
    };
    let mut facts = attr.as_ref().map_or_else(|error| failure("interface", error), capabilities);
    facts.text = format!(
        "#\n#      Transport: {name}\n#         Device: {device}\n#           Type: {kind}\n\
         #  System device: <unknown>\n#\n{}#\n",
        facts.text
    );
    let identity = [("name", name.as_str()), ("device", device), ("type", kind)];
    facts.members.extend(identity.map(|(key, value)| (key.into(), value.into())));
    facts
}

fn capabilities(attr: &uct_iface_attr_t) -> Facts {
    let mut facts = Facts { text: "#      capabilities:\n".into(), ..Facts::default() };
    let uct_ppn_bandwidth { shared, dedicated } = attr.bandwidth;
    let shown = format!("{:.2}/ppn + {:.2} MB/sec", shared / MEGABYTE, dedicated / MEGABYTE);
    facts.add("bandwidth", shown, json!({ "shared": shared, "dedicated": dedicated }));
    for (label, seconds) in [("latency", attr.latency.c), ("overhead", attr.overhead)] {
        facts.add(label, format!("{:.0} nsec", seconds * 1e9), seconds);
    }
    transfers(&mut facts, &attr.cap);
    atomics(&mut facts, &attr.cap);

    let flags = attr.cap.flags;
    let ways =
        [(UCT_IFACE_FLAG_CONNECT_TO_EP, "to ep"), (UCT_IFACE_FLAG_CONNECT_TO_IFACE, "to iface")];
    facts.names("connection", flags, &ways);
    facts.add("device priority", attr.priority, attr.priority);
    facts.add("device num paths", attr.dev_num_paths, attr.dev_num_paths);
    let most = (attr.max_num_eps != usize::MAX).then_some(attr.max_num_eps);
    facts.add("max eps", most.map_or("inf".into(), |most| most.to_string()), most);
    facts.bytes("device address", attr.device_addr_len);
    if flags & UCT_IFACE_FLAG_CONNECT_TO_IFACE != 0 {
        facts.bytes("iface address", attr.iface_addr_len);
    }
    if flags & UCT_IFACE_FLAG_CONNECT_TO_EP != 0 {
        facts.bytes("ep address", attr.ep_addr_len);
    }
    let errors = [
        (UCT_IFACE_FLAG_ERRHANDLE_AM_ID, "active message id"),
        (UCT_IFACE_FLAG_ERRHANDLE_REMOTE_MEM, "remote access"),
        (UCT_IFACE_FLAG_ERRHANDLE_PEER_FAILURE, "peer failure"),
        (UCT_IFACE_FLAG_EP_CHECK, "ep_check"),
        (UCT_IFACE_FLAG_EP_KEEPALIVE, "keepalive"),
    ];
    facts.names("error handling", flags, &errors);
    facts
}

fn transfers(facts: &mut Facts, cap: &uct_iface_cap) {
    let has = |flag| cap.flags & flag != 0;
    let uct_iface_cap { put, get, am, tag, .. } = *cap;
    // Each kind's flags are three bits in a row: short, copied and zero-copy.
    macro_rules! kind {
        ($name:literal, $limits:ident, $short:ident) => {
            if has($short) {
                facts.limit(concat!($name, "_short"), 0, $limits.max_short, None);
            }
            if has($short << 1) {
                facts.limit(concat!($name, "_bcopy"), 0, $limits.max_bcopy, None);
            }
            if has($short << 2) {
                let parts = Some($limits.max_iov);
                facts.limit(concat!($name, "_zcopy"), $limits.min_zcopy, $limits.max_zcopy, parts);
                facts.limit(concat!($name, "_opt_zcopy_align"), 0, $limits.opt_zcopy_align, None);
                facts.limit(concat!($name, "_align_mtu"), 0, $limits.align_mtu, None);
            }
        };
    }
    kind!("put", put, UCT_IFACE_FLAG_PUT_SHORT);
    kind!("get", get, UCT_IFACE_FLAG_GET_SHORT);
    kind!("am", am, UCT_IFACE_FLAG_AM_SHORT);
    let (eager, rndv) = (tag.eager, tag.rndv);
    for (flag, label, most, parts) in [
        (UCT_IFACE_FLAG_AM_ZCOPY, "am header", am.max_hdr, None),
        (UCT_IFACE_FLAG_TAG_EAGER_SHORT, "tag_eager_short", eager.max_short, None),
        (UCT_IFACE_FLAG_TAG_EAGER_BCOPY, "tag_eager_bcopy", eager.max_bcopy, None),
        (UCT_IFACE_FLAG_TAG_EAGER_ZCOPY, "tag_eager_zcopy", eager.max_zcopy, Some(eager.max_iov)),
        (UCT_IFACE_FLAG_TAG_RNDV_ZCOPY, "tag_rndv_zcopy", rndv.max_zcopy, Some(rndv.max_iov)),
    ] {
        if has(flag) {
            facts.limit(label, 0, most, parts);
        }
    }
}

fn atomics(facts: &mut Facts, cap: &uct_iface_cap) {
    if cap.flags & (UCT_IFACE_FLAG_ATOMIC_CPU | UCT_IFACE_FLAG_ATOMIC_DEVICE) == 0 {
        return;
    }
    let domains = [(UCT_IFACE_FLAG_ATOMIC_CPU, "cpu"), (UCT_IFACE_FLAG_ATOMIC_DEVICE, "device")];
    facts.names("domain", cap.flags, &domains);
    let posts = [(32, cap.atomic32.op_flags), (64, cap.atomic64.op_flags)];
    let fetches = [(32, cap.atomic32.fop_flags), (64, cap.atomic64.fop_flags)];
    // In the order of `uct_atomic_op_t`.
    for (widths, names) in [
        (posts, &["add", "and", "or", "xor"][..]),
        (fetches, &["fadd", "fand", "for", "fxor", "swap", "cswap"]),
    ] {
        for (opcode, name) in names.iter().enumerate() {
            let bits: Vec<_> =
                widths.iter().filter(|x| x.1 >> opcode & 1 != 0).map(|x| x.0).collect();
            let shown: Vec<_> = bits.iter().map(u32::to_string).collect();
            if !bits.is_empty() {
                facts.add(&format!("atomic_{name}"), shown.join(", ") + " bit", bits);
            }
        }
    }
}
