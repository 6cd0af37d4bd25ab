//! The node's routes, in all its tables.

use std::{io, net::IpAddr};

use ipnet::IpNet;
use zerocopy::{FromBytes, FromZeros as _, Immutable, IntoBytes};

use super::netlink::{Attributes, Netlink, attribute};

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct RouteHead {
    family: u8,
    prefix: u8,
    _between: [u8; 5],
    kind: u8,
    flags: u32,
}

/// `RTM_F_FIB_MATCH`: asks for the table's entry, and not for what one packet would do.
const WHOLE_ENTRY: u32 = 0x2000;

/// Where the node would send a packet of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Missing,
    /// The address is the node's.
    Local,
    Out {
        device: u32,
        gateway: Option<IpAddr>,
        is_default: bool,
    },
}

/// The last two are from routes of type `blackhole` and `prohibit`.
pub fn is_lack_of_route(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::ENETUNREACH | libc::EHOSTUNREACH | libc::EINVAL | libc::EACCES)
    )
}

pub fn to(netlink: &mut Netlink, address: IpAddr) -> io::Result<Route> {
    let (family, octets) = match address {
        IpAddr::V4(v4) => (libc::AF_INET, v4.octets().to_vec()),
        IpAddr::V6(v6) => (libc::AF_INET6, v6.octets().to_vec()),
    };
    let mut ask = |flags| {
        let (family, prefix) = (family as u8, 8 * octets.len() as u8);
        let head = RouteHead { family, prefix, flags, ..RouteHead::new_zeroed() };
        let read = |head: RouteHead, found: Attributes<'_>| {
            Some((head, found.value(libc::RTA_OIF), found.ip(libc::RTA_GATEWAY)))
        };
        match netlink.get(libc::RTM_GETROUTE, &head, &attribute(libc::RTA_DST, &octets), read) {
            Err(error) if is_lack_of_route(&error) => Ok(None),
            answer => answer,
        }
    };
    Ok(match (ask(0)?, ask(WHOLE_ENTRY)?) {
        (Some((head, ..)), _) if head.kind == libc::RTN_LOCAL => Route::Local,
        (Some((_, Some(device), gateway)), Some((entry, ..))) => {
            Route::Out { device, gateway, is_default: entry.prefix == 0 }
        }
        _ => Route::Missing,
    })
}

/// The networks that are routed to a device, by its index, that `is_wanted`. No default route counts.
pub fn behind(is_wanted: impl Fn(u32) -> bool) -> io::Result<Vec<IpNet>> {
    let everything = RouteHead::new_zeroed();
    Netlink::open(0)?.dump(libc::RTM_GETROUTE, &everything, &[], |head: RouteHead, attributes| {
        attributes.value(libc::RTA_OIF).filter(|&device| is_wanted(device))?;
        IpNet::new(attributes.ip(libc::RTA_DST)?, head.prefix).ok()
    })
}

/// Whether this thread's namespace has more `ip rule`s than it began with.
pub fn has_policy_rules() -> io::Result<bool> {
    let (everything, family) = (RouteHead::new_zeroed(), |head: RouteHead| i32::from(head.family));
    let rules =
        Netlink::open(0)?.dump(libc::RTM_GETRULE, &everything, &[], |it, _| Some(family(it)))?;
    let count = |wanted| rules.iter().filter(|&&family| family == wanted).count();
    Ok(count(libc::AF_INET) > 3 || count(libc::AF_INET6) > 2)
}
