//! API objects, as protobuf or JSON, to facts. Only the fields that we use are read.

mod encoded;
mod envelope;
mod metadata;
mod peer;
mod protobuf;
mod service;
mod slice;
#[cfg(test)]
mod tests;
mod text;
mod watched;
#[cfg(test)]
mod wire_tests;

pub use self::{
    encoded::{Encoded, Identity, identity, parse},
    envelope::{ApiError, Encoding, Event, PageMetadata, PageReader},
    peer::{CONDITION, Peer, UNWRAPS, primary_addresses},
    text::{cidrs, lenient_ip, lenient_range},
    watched::{Selector, Watched, object},
};
