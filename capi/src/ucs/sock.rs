//! IPv4 and IPv6 socket addresses.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use libc::{sa_family_t, sockaddr, sockaddr_storage, socklen_t};

use super::*;

unsafe fn read(addr: *const sockaddr) -> Result<SocketAddr> {
    // SAFETY: as the caller vouches: an address is as long as its family says.
    unsafe { convert::socket_address(ucs_sock_addr_t { addr, addrlen: socklen_t::MAX }) }
}

fn length(address: SocketAddr) -> usize {
    if address.is_ipv4() { size_of::<libc::sockaddr_in>() } else { size_of::<libc::sockaddr_in6>() }
}

unsafe fn write<T>(addr: *mut T, address: SocketAddr) -> ucs_status_t {
    let storage = convert::socket_storage(address);
    // SAFETY: the caller has room for an address of this family.
    unsafe { addr.cast::<u8>().copy_from((&raw const storage).cast(), length(address)) };
    UCS_OK
}

fn not_a(kind: &str, text: &str) -> ucs::Error {
    UCS_ERR_INVALID_ADDR.because(format_args!("'{text}' is not {kind}"))
}

/// Gives the size of an address, by its family.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_sockaddr_sizeof(
    addr: *const sockaddr,
    size_p: *mut usize,
) -> ucs_status_t {
    // SAFETY: as the caller vouches.
    guard("ucs_sockaddr_sizeof", || unsafe {
        *size_p = length(read(addr)?);
        Ok(UCS_OK)
    })
}

/// Gives the port, in host order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_sockaddr_get_port(
    addr: *const sockaddr,
    port_p: *mut u16,
) -> ucs_status_t {
    // SAFETY: as the caller vouches.
    guard("ucs_sockaddr_get_port", || unsafe {
        *port_p = read(addr)?.port();
        Ok(UCS_OK)
    })
}

/// Sets the port, from host order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_sockaddr_set_port(addr: *mut sockaddr, port: u16) -> ucs_status_t {
    // SAFETY: as the caller vouches.
    guard("ucs_sockaddr_set_port", || unsafe {
        let mut address = read(addr)?;
        address.set_port(port);
        Ok(write(addr, address))
    })
}

/// Makes the wildcard address of a family. The port stays.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_sockaddr_set_inaddr_any(
    addr: *mut sockaddr,
    af: sa_family_t,
) -> ucs_status_t {
    // SAFETY: as the caller vouches.
    guard("ucs_sockaddr_set_inaddr_any", || unsafe {
        let before = std::mem::replace(&mut (*addr).sa_family, af);
        let old = read(addr).inspect_err(|_| (*addr).sa_family = before)?;
        let any =
            if old.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        Ok(write(addr, SocketAddr::new(any, old.port())))
    })
}

/// Writes `IPv4:port` or `IPv6%scope:port` into `max_size` bytes, and returns `buf`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_sockaddr_str(
    sock_addr: *const sockaddr,
    buf: *mut c_char,
    max_size: usize,
) -> *const c_char {
    // SAFETY: as the caller vouches.
    unsafe {
        let text = match read(sock_addr) {
            Ok(SocketAddr::V6(a)) => format!("{}%{}:{}", a.ip(), a.scope_id(), a.port()),
            Ok(address) => format!("{}:{}", address.ip(), address.port()),
            Err(_) if sock_addr.is_null() => "<null>".into(),
            Err(_) => "<invalid address family>".into(),
        };
        put(buf, max_size, text)
    }
}

/// Reads a numeric IP address, and sets the port to 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_sock_ipstr_to_sockaddr(
    ip_str: *const c_char,
    sa_storage: *mut sockaddr_storage,
) -> ucs_status_t {
    // SAFETY: as the caller vouches.
    guard("ucs_sock_ipstr_to_sockaddr", || unsafe {
        let text = text(ip_str);
        let ip = text.parse().map_err(|_| not_a("an IP address", &text))?;
        Ok(write(sa_storage, SocketAddr::new(ip, 0)))
    })
}

/// Reads `IP`, `IPv4:port` or `[IPv6]:port`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_sock_ipportstr_to_sockaddr(
    ip_port_str: *const c_char,
    default_port: u16,
    sa_storage: *mut sockaddr_storage,
) -> ucs_status_t {
    // SAFETY: as the caller vouches.
    guard("ucs_sock_ipportstr_to_sockaddr", || unsafe {
        let text = text(ip_port_str);
        let bare = text.parse::<IpAddr>().map(|ip| SocketAddr::new(ip, default_port));
        let address =
            bare.or_else(|_| text.parse()).or_else(|_| format!("{text}:{default_port}").parse());
        Ok(write(sa_storage, address.map_err(|_| not_a("an IP address and port", &text))?))
    })
}

/// Reads a port number.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_sock_port_from_string(
    port_str: *const c_char,
    port: *mut u16,
) -> ucs_status_t {
    // SAFETY: as the caller vouches.
    guard("ucs_sock_port_from_string", || unsafe {
        let text = text(port_str);
        *port = text.parse().map_err(|_| not_a("a port", &text))?;
        Ok(UCS_OK)
    })
}

/// Calls `setsockopt`, and logs its failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_socket_setopt(
    fd: c_int,
    level: c_int,
    optname: c_int,
    optval: *const c_void,
    optlen: socklen_t,
) -> ucs_status_t {
    guard("ucs_socket_setopt", || {
        // SAFETY: as the caller vouches.
        match unsafe { libc::setsockopt(fd, level, optname, optval, optlen) } {
            0 => Ok(UCS_OK),
            _ => Err(UCS_ERR_IO_ERROR.because(io::Error::last_os_error())),
        }
    })
}

/// Closes `*fd_p` unless it is -1, and sets it to -1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_close_fd(fd_p: *mut c_int) {
    // SAFETY: as the caller vouches.
    unsafe {
        if *fd_p != -1 {
            libc::close(fd_p.replace(-1));
        }
    }
}
