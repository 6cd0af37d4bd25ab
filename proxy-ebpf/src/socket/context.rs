//! The context of a socket hook, the same for both IP families.

use core::ptr::{read_volatile, write_volatile};

use aya_ebpf::{
    bindings::bpf_sock_addr,
    helpers::generated::{bpf_get_current_pid_tgid, bpf_get_netns_cookie, bpf_get_socket_cookie},
    programs::SockAddrContext,
};
use proxy_common::{Address, Family, Protocol, SocketAddress};
use zerocopy::transmute;

use crate::maps;

pub const V4_MAPPED_PREFIX: u32 = 0xffff_u32.to_be();
/// `TCP_ESTABLISHED`, which is also the state of a connected UDP socket.
const ESTABLISHED: u32 = 1;

/// The caller, in the machine's PID namespace.
#[inline(always)]
pub fn process() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_get_current_pid_tgid() >> 32 }
}

/// One system call, as a hook sees it.
///
/// Every access is a volatile 32-bit one, as the verifier requires of a context. `family` is a
/// constant in each hook, so its branches fold away.
pub struct SocketContext<'a> {
    pub context: &'a SockAddrContext,
    family: Family,
}

impl<'a> SocketContext<'a> {
    #[inline(always)]
    pub fn new(context: &'a SockAddrContext, family: Family) -> Self {
        Self { context, family }
    }

    #[inline(always)]
    fn raw(&self) -> *mut bpf_sock_addr {
        self.context.sock_addr
    }

    #[inline(always)]
    pub fn protocol(&self) -> Option<Protocol> {
        // SAFETY: the kernel passed a valid context.
        match unsafe { read_volatile(&raw const (*self.raw()).protocol) } {
            tcp if tcp == Protocol::Tcp as u32 => Some(Protocol::Tcp),
            udp if udp == Protocol::Udp as u32 => Some(Protocol::Udp),
            _ => None,
        }
    }

    /// The other end: the destination of a connect or send, the source of a receive.
    #[inline(always)]
    pub fn remote(&self) -> SocketAddress {
        let raw = self.raw();
        // SAFETY: the kernel passed a valid context, and each hook reads its own family's field.
        unsafe {
            let words: [u32; 4] = match self.family {
                Family::V4 => [0, 0, V4_MAPPED_PREFIX, read_volatile(&raw const (*raw).user_ip4)],
                Family::V6 => [
                    read_volatile(&raw const (*raw).user_ip6[0]),
                    read_volatile(&raw const (*raw).user_ip6[1]),
                    read_volatile(&raw const (*raw).user_ip6[2]),
                    read_volatile(&raw const (*raw).user_ip6[3]),
                ],
            };
            let address: Address = transmute!(words);
            SocketAddress::new(
                address,
                u16::from_be(read_volatile(&raw const (*raw).user_port) as u16),
            )
        }
    }

    #[inline(always)]
    pub fn set_remote(&self, remote: &SocketAddress) {
        let raw = self.raw();
        let words: [u32; 4] = transmute!(remote.address);
        // SAFETY: as in `remote`. These fields are writable in every hook that we attach.
        unsafe {
            match self.family {
                Family::V4 => write_volatile(&raw mut (*raw).user_ip4, words[3]),
                Family::V6 => {
                    write_volatile(&raw mut (*raw).user_ip6[0], words[0]);
                    write_volatile(&raw mut (*raw).user_ip6[1], words[1]);
                    write_volatile(&raw mut (*raw).user_ip6[2], words[2]);
                    write_volatile(&raw mut (*raw).user_ip6[3], words[3]);
                }
            }
            write_volatile(&raw mut (*raw).user_port, remote.port.to_be().into());
        }
    }

    #[inline(always)]
    pub fn is_connected(&self) -> bool {
        // SAFETY: the kernel passed a valid context, and its socket is never null.
        unsafe {
            read_volatile(&raw const (*(*self.raw()).__bindgen_anon_1.sk).state) == ESTABLISHED
        }
    }

    /// Whether the kernel has the socket connected to `remote`.
    #[inline(always)]
    pub fn is_connected_to(&self, remote: &SocketAddress) -> bool {
        // SAFETY: as in `is_connected`.
        let (words, port): ([u32; 4], u16) = unsafe {
            let socket = (*self.raw()).__bindgen_anon_1.sk;
            let words = match self.family {
                Family::V4 => [0, 0, V4_MAPPED_PREFIX, read_volatile(&raw const (*socket).dst_ip4)],
                Family::V6 => [
                    read_volatile(&raw const (*socket).dst_ip6[0]),
                    read_volatile(&raw const (*socket).dst_ip6[1]),
                    read_volatile(&raw const (*socket).dst_ip6[2]),
                    read_volatile(&raw const (*socket).dst_ip6[3]),
                ],
            };
            (words, read_volatile(&raw const (*socket).dst_port))
        };
        self.is_connected() && SocketAddress::new(transmute!(words), u16::from_be(port)) == *remote
    }

    /// The address that the socket is bound to, if any.
    #[inline(always)]
    pub fn bound_address(&self, like: &Address) -> Option<Address> {
        // SAFETY: as in `is_connected`.
        let words: [u32; 4] = unsafe {
            let socket = (*self.raw()).__bindgen_anon_1.sk;
            let v4 = read_volatile(&raw const (*socket).src_ip4);
            let v6 = [
                read_volatile(&raw const (*socket).src_ip6[0]),
                read_volatile(&raw const (*socket).src_ip6[1]),
                read_volatile(&raw const (*socket).src_ip6[2]),
                read_volatile(&raw const (*socket).src_ip6[3]),
            ];
            if like.is_v4() { [0, 0, V4_MAPPED_PREFIX, v4] } else { v6 }
        };
        let address: Address = transmute!(words);
        (address != Address::ANY_V4 && address != Address::ANY_V6).then_some(address)
    }

    /// Whether the socket is in the agent's network namespace.
    #[inline(always)]
    pub fn is_from_host(&self) -> bool {
        maps::host.get(0).is_some_and(|host| host.netns_cookie == self.netns_cookie())
    }

    /// Notes the namespace and process as the agent's, if this is the socket that it announced.
    #[inline(always)]
    pub fn identify_host(&self) {
        let Some(host) = maps::host.get_ptr_mut(0) else { return };
        // SAFETY: the pointer is to the array's element.
        unsafe {
            if (*host).socket_cookie == self.socket_cookie() {
                ((*host).netns_cookie, (*host).process) = (self.netns_cookie(), process());
            }
        }
    }

    #[inline(always)]
    pub fn is_being_rebound(&self) -> bool {
        maps::rebinding.get(0).is_some_and(|&cookie| cookie != 0 && cookie == self.socket_cookie())
    }

    #[inline(always)]
    pub fn is_by_agent(&self) -> bool {
        maps::host.get(0).is_some_and(|host| host.process == process())
    }

    #[inline(always)]
    pub fn socket_cookie(&self) -> u64 {
        // SAFETY: the helper takes this context.
        unsafe { bpf_get_socket_cookie(self.raw().cast()) }
    }

    #[inline(always)]
    pub fn netns_cookie(&self) -> u64 {
        // SAFETY: the helper takes this context.
        unsafe { bpf_get_netns_cookie(self.raw().cast()) }
    }
}
