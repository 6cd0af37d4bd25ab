//! Writes IP headers for the packets that we make.

use proxy_common::Tuple;
use zerocopy::transmute;

use super::{
    skb::Skb,
    wire::{self, Ipv4, Ipv6, Sum, len},
};

/// Returns the header's sum, which is never 0, or 0 if it could not be stored.
#[inline(never)]
pub fn store_ip(skb: Skb, start: u32, tuple: &Tuple, payload_length: u32, hops: u8) -> u32 {
    let (source, destination, protocol) = (tuple.source, tuple.destination, tuple.protocol as u8);
    let stored = if source.is_v4() {
        let mut header = Ipv4 {
            version_and_words: 0x45,
            service: 0,
            length: ((len::<Ipv4>() + payload_length) as u16).to_be(),
            id: 0,
            fragment: 0x4000_u16.to_be(),
            ttl: hops,
            protocol,
            checksum: 0,
            source: wire::unmapped(&source),
            destination: wire::unmapped(&destination),
        };
        header.checksum = Sum::of::<5>(transmute!(header)).checksum();
        skb.store(start, &header, 0).map(|()| Sum::of::<5>(transmute!(header)))
    } else {
        let payload_length = (payload_length as u16).to_be();
        let header = Ipv6 {
            version_and_flow: (6_u32 << 28).to_be(),
            payload_length,
            next: protocol,
            hops,
            source,
            destination,
        };
        skb.store(start, &header, 0).map(|()| Sum::of::<10>(transmute!(header)))
    };
    stored.map_or(0, Sum::folded)
}
