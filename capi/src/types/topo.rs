//! The devices of a host.

/// The index of a device on this host.
pub type ucs_sys_device_t = u8;

/// No device, or an unknown one.
pub const UCS_SYS_DEVICE_ID_UNKNOWN: u8 = u8::MAX;

/// What lies between two devices.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_sys_dev_distance {
    /// In seconds.
    pub latency: f64,
    /// In bytes a second. rucx assumes no limit.
    pub bandwidth: f64,
}
pub type ucs_sys_dev_distance_t = ucs_sys_dev_distance;
