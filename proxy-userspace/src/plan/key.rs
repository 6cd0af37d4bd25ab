//! The hashes that name a Service and its ports in the kernel. Affinity entries carry them from one
//! release to the next, so they must never change.

use std::hash::Hasher as _;

use proxy_common::{Family, Set};

use crate::cluster::facts::{Name, Port};

/// [`Set::service`] for this name.
pub fn service_key(name: &Name) -> u64 {
    Set::service(hash(&[name.namespace().as_bytes(), name.name().as_bytes()]))
}

/// [`Set::service_port`].
pub fn service_port(name: &Name, family: Family, port: &Port) -> u64 {
    let port = hash(&[port.name.as_bytes(), &[port.protocol as u8], family.as_str().as_bytes()]);
    service_key(name) << Set::PORT_BITS | port >> (u64::BITS - Set::PORT_BITS)
}

/// [`NatSettings::node_seed`](proxy_common::NatSettings::node_seed) for this node's name.
pub fn node_seed(name: &str) -> u32 {
    (hash(&[name.as_bytes()]) >> u32::BITS) as u32
}

/// FNV-1a. The trailing zeros carry the last bytes up into the high bits, which are the ones used.
fn hash(parts: &[&[u8]]) -> u64 {
    let mut hash = fnv::FnvHasher::default();
    for part in parts {
        hash.write(part);
        hash.write(&[0; 4]);
    }
    hash.finish()
}

#[cfg(test)]
mod tests {
    use proxy_common::Protocol::{Tcp, Udp};

    use super::*;

    #[test]
    fn a_nodes_seed_never_changes() {
        assert_eq!(node_seed("node-a"), 0x083f_45b5);
    }

    #[test]
    fn a_service_ports_hash_never_changes() {
        for (service, port, protocol, family, hash) in [
            ("default/kubernetes", "https", Tcp, Family::V4, 0x4f7b_d0f2_08c4_6137),
            ("kube-system/kube-dns", "dns", Udp, Family::V6, 0xfd78_3b11_e1d5_4819),
        ] {
            let name = Name::parse(service).unwrap();
            let port = Port { name: port.into(), protocol, number: 1, node_port: 0 };
            assert_eq!(
                (service_key(&name), service_port(&name, family, &port)),
                (hash >> 24, hash)
            );
        }
    }
}
