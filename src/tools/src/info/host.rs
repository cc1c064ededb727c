//! What `ucx_info` tells of the machine, rather than of the library.

use std::{
    hint::black_box,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use ucs::os::hardware::{self, Adapter};

use super::Section;

pub fn system() -> Section {
    let facts = [hardware::cpu_vendor(), hardware::cpu_model(), hardware::product_name()];
    let [vendor, model, product] = facts.map(|fact| fact.unwrap_or("unknown".into()));
    Section {
        key: "system",
        text: format!("# CPU vendor: {vendor}\n# CPU model: {model}\n# Product name: {product}\n"),
        json: json!({ "cpu_vendor": vendor, "cpu_model": model, "product_name": product }),
    }
}

pub fn topology() -> Section {
    let row = |a: &str, b: &str, c: &str, d: &str| format!("# {a:<16} {b:<14} {c:<10} {d}\n");
    let mut text =
        "#\n# System topology\n#\n".to_owned() + &row("device", "PCI", "NUMA node", "CPUs");
    let mut list = Vec::new();
    for adapter in Adapter::all(hardware::CLASSES) {
        let (cpus, Adapter { name, function, numa_node: node }) = (adapter.cpus(), adapter);
        let address = function.file_name().unwrap_or_default().display().to_string();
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
