//! Reads the kernel's conntrack table. Attribute numbers are those of `nfnetlink_conntrack.h`.

use std::io;

use proxy_common::{Address, Phase, Protocol, Tuple};

use super::netlink::{Attributes, Netlink};

const GET_ENTRIES: u16 = 1 << 8 | 1;
const SEEN_REPLY: u32 = 1 << 1;
const ASSURED: u32 = 1 << 2;
const DESTINATION_NAT: u32 = 1 << 5;

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    /// As the client sends it.
    pub original: Tuple,
    /// As the server answers.
    pub reply: Tuple,
    pub phase: Phase,
    pub has_destination_nat: bool,
    pub is_answered: bool,
    pub is_assured: bool,
    pub seconds_left: u32,
}

impl Entry {
    /// The request as netfilter sends it on.
    pub fn leaving(&self) -> Tuple {
        self.reply.reversed()
    }
}

/// The entries of our protocols that are wanted. The table may have millions.
pub fn entries(is_wanted: impl Fn(&Entry) -> bool) -> io::Result<Vec<Entry>> {
    let read = |_: [u8; 4], it: Attributes<'_>| {
        let status = u32::from_be_bytes(it.value(3)?);
        // The kernel counts the same states from 1.
        let state = it.nested(4).nested(1).value::<u8>(1).filter(|state| (1..=8).contains(state));
        let entry = Entry {
            original: tuple(it.nested(1))?,
            reply: tuple(it.nested(2))?,
            phase: state.map_or(Phase::ESTABLISHED, |state| Phase(state - 1)),
            has_destination_nat: status & DESTINATION_NAT != 0,
            is_answered: status & SEEN_REPLY != 0,
            is_assured: status & ASSURED != 0,
            seconds_left: u32::from_be_bytes(it.value(7)?),
        };
        Some(entry).filter(&is_wanted)
    };
    Netlink::dump_netfilter(GET_ENTRIES, read)
}

fn tuple(attributes: Attributes<'_>) -> Option<Tuple> {
    let (addresses, transport) = (attributes.nested(1), attributes.nested(2));
    let address = |v4, v6| addresses.ip(v4).or_else(|| addresses.ip(v6)).map(Address::from);
    let port = |kind| transport.value(kind).map(u16::from_be_bytes);
    let is_ours = |&it: &u8| Protocol::from_code(it.into()).is_some();
    Some(Tuple {
        source: address(1, 3)?,
        destination: address(2, 4)?,
        source_port: port(2)?,
        destination_port: port(3)?,
        protocol: transport.value(1).filter(is_ours)?.into(),
        direction: 0,
    })
}
