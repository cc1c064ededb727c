//! The network adapters of this host, and how far they are from each other and from memory.

use std::{ffi::CString, path::Path, sync::LazyLock};

use ucs::os::hardware::{self, Adapter};

use super::*;

/// The seconds that crossing between root complexes, and between NUMA nodes, is taken to add.
/// These are UCX's estimates, not measurements.
const OTHER_ROOT: f64 = 300e-9;
const OTHER_NODE: f64 = 500e-9;

struct Device {
    name: CString,
    adapter: Adapter,
}

static DEVICES: LazyLock<Vec<Device>> = LazyLock::new(|| find(Path::new(hardware::CLASSES)));

/// One for each PCI function, named after its RDMA device if it has one.
fn find(classes: &Path) -> Vec<Device> {
    let mut devices = Vec::<Device>::new();
    for adapter in Adapter::all(classes) {
        if devices.iter().all(|known| known.adapter.function != adapter.function) {
            devices
                .push(Device { name: CString::new(&*adapter.name).unwrap_or_default(), adapter });
        }
    }
    devices.truncate(UCS_SYS_DEVICE_ID_UNKNOWN.into());
    devices
}

impl Device {
    fn latency_to_node(&self, node: Option<u32>) -> f64 {
        let differs = self.adapter.numa_node.zip(node).is_some_and(|(a, b)| a != b);
        if differs { OTHER_NODE } else { 0.0 }
    }

    fn latency_to(&self, other: &Self) -> f64 {
        let [a, b] = [self, other].map(|device| {
            device.adapter.function.iter().find(|part| part.as_encoded_bytes().starts_with(b"pci"))
        });
        self.latency_to_node(other.adapter.numa_node).max(if a == b { 0.0 } else { OTHER_ROOT })
    }
}

fn device(index: ucs_sys_device_t) -> Option<&'static Device> {
    DEVICES.get(usize::from(index))
}

fn at(latency: Option<f64>) -> ucs_sys_dev_distance_t {
    ucs_sys_dev_distance_t { latency: latency.unwrap_or(0.0), bandwidth: f64::INFINITY }
}

/// How many network adapters there are. They are numbered from 0.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_topo_num_devices() -> c_uint {
    DEVICES.len() as c_uint
}

/// The name of a device, such as `mlx5_0`.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_topo_sys_device_get_name(sys_dev: ucs_sys_device_t) -> *const c_char {
    let none = if sys_dev == UCS_SYS_DEVICE_ID_UNKNOWN { c"<unknown>" } else { c"<invalid>" };
    device(sys_dev).map_or(none, |device| &device.name).as_ptr()
}

/// Estimates the distance between two devices. An unknown one is near everything.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_topo_get_distance(
    device1: ucs_sys_device_t,
    device2: ucs_sys_device_t,
    distance: *mut ucs_sys_dev_distance_t,
) -> ucs_status_t {
    let latency = device(device1).zip(device(device2)).map(|(a, b)| a.latency_to(b));
    // SAFETY: as the caller vouches.
    unsafe { *distance = at(latency) };
    UCS_OK
}

/// Estimates the distance from a device to the memory of the node that this thread runs on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_topo_get_memory_distance(
    sys_dev: ucs_sys_device_t,
    distance: *mut ucs_sys_dev_distance_t,
) {
    let here = Some(ucs::os::host::numa_node());
    // SAFETY: as the caller vouches.
    unsafe { *distance = at(device(sys_dev).map(|device| device.latency_to_node(here))) };
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn adapters_are_found_once_and_placed_by_root_and_node() {
        let sys = std::env::temp_dir().join(format!("rucx-topo-{}", std::process::id()));
        for (class, function, node) in [
            ("infiniband/mlx5_0", "pci0/a", 0),
            ("net/ib0", "pci0/a", 0),
            ("net/eth0", "pci0/b", 0),
            ("net/eth1", "pci1/c", -1),
            ("net/eth2", "pci2/d", 1),
        ] {
            let (class, function) = (sys.join(class), sys.join(function));
            for directory in [&class, &function, &sys.join("net/lo")] {
                fs::create_dir_all(directory).unwrap();
            }
            fs::write(function.join("numa_node"), format!("{node}\n")).unwrap();
            fs::write(function.join("local_cpulist"), "0\n").unwrap();
            std::os::unix::fs::symlink(function, class.join("device")).unwrap();
        }
        let found = find(&sys);
        fs::remove_dir_all(sys).unwrap();
        let seen = found.iter().map(|device| (&*device.name, found[0].latency_to(device)));
        let expected =
            [(c"mlx5_0", 0.0), (c"eth0", 0.0), (c"eth1", OTHER_ROOT), (c"eth2", OTHER_NODE)];
        assert_eq!(Vec::from_iter(seen), expected);
    }
}
