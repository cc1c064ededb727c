//! The devices of a host.

/// The index of a device on this host.
pub type ucs_sys_device_t = u8;

/// No device, or an unknown one.
pub const UCS_SYS_DEVICE_ID_UNKNOWN: u8 = u8::MAX;
