//! What `ucx_info` tells of the machine, rather than of the library.

use std::{
    fs,
    hint::black_box,
    path::Path,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use super::Section;

fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().into())
}

pub fn system() -> Section {
    let cpuinfo = read("/proc/cpuinfo").unwrap_or_default();
    // x86 has the first of each pair of keys, and Arm the second.
    let field = |keys: [&str; 2]| {
        let mut pairs = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        pairs.find(|(key, _)| keys.contains(&key.trim())).map_or("unknown", |pair| pair.1.trim())
    };
    let (vendor, model) =
        (field(["vendor_id", "CPU implementer"]), field(["model name", "CPU part"]));
    let vendor = vendor.trim_start_matches("Genuine").trim_start_matches("Authentic");
    let product = read("/sys/devices/virtual/dmi/id/product_name").unwrap_or("unknown".into());
    Section {
        key: "system",
        text: format!("# CPU vendor: {vendor}\n# CPU model: {model}\n# Product name: {product}\n"),
        json: json!({ "cpu_vendor": vendor, "cpu_model": model, "product_name": product }),
    }
}

pub fn topology() -> Section {
    let classes = ["/sys/class/infiniband", "/sys/class/net"].map(fs::read_dir);
    let mut adapters: Vec<_> = (classes.into_iter().flatten().flatten().flatten())
        .filter_map(|entry| {
            // A virtio adapter lies one level below its PCI function.
            let device = entry.path().join("device").canonicalize().ok()?;
            let function = device.ancestors().find(|path| path.join("local_cpulist").exists())?;
            let node = read(function.join("numa_node"))?.parse::<u32>().ok();
            let address = function.file_name()?.display().to_string();
            let name = entry.file_name().display().to_string();
            Some((name, address, node, read(function.join("local_cpulist"))?))
        })
        .collect();
    adapters.sort();
    let row = |a: &str, b: &str, c: &str, d: &str| format!("# {a:<16} {b:<14} {c:<10} {d}\n");
    let mut text =
        "#\n# System topology\n#\n".to_owned() + &row("device", "PCI", "NUMA node", "CPUs");
    let mut list = Vec::new();
    for (name, address, node, cpus) in adapters {
        text += &row(&name, &address, &node.map_or("-".into(), |node| node.to_string()), &cpus);
        list.push(json!({ "device": name, "pci": address, "numa_node": node, "cpus": cpus }));
    }
    Section { key: "topology", text, json: list.into() }
}

pub fn copy_speed() -> Section {
    const LARGEST: usize = 256 << 20;
    const ENOUGH: Duration = Duration::from_millis(50);
    let (source, mut target) = (vec![1u8; LARGEST], vec![2u8; LARGEST]);
    let (mut text, mut list) = (String::from("# Memcpy bandwidth:\n"), Vec::<Value>::new());
    for size in (12..=LARGEST.ilog2()).map(|power| 1 << power) {
        let (from, to, batch) = (&source[..size], &mut target[..size], (1 << 20) / size + 1);
        let (start, mut copied) = (Instant::now(), 0);
        while start.elapsed() < ENOUGH {
            (0..batch).for_each(|_| black_box(&mut *to).copy_from_slice(from));
            copied += batch * size;
        }
        let speed = copied as f64 / start.elapsed().as_secs_f64();
        text += &format!("#     {size:>10} bytes: {:.3} MB/s\n", speed / f64::from(1 << 20));
        list.push(json!({ "size": size, "bytes_per_second": speed }));
    }
    Section { key: "memcpy", text, json: list.into() }
}
