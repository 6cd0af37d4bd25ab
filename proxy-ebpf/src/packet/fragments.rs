//! Later fragments have no ports, so they follow what was done to the first.

use aya_ebpf::bindings::BPF_ANY;
use proxy_common::{Counter, Direction, FragmentKey, FragmentRoute};
use zerocopy::FromZeros as _;

use super::{context::PacketContext, parse::Ip};
use crate::{maps, words};

/// As long as Linux waits for the rest of an IPv4 datagram.
const SECONDS: u32 = 30;
/// In place of a direction: a note that a later fragment came with no first. If the first then
/// comes and is translated, the datagram is counted as lost.
const OVERTAKEN: u16 = 0;

#[inline(always)]
fn key(ip: &Ip, direction: Direction) -> FragmentKey {
    let Ip { source, destination, fragment_id: id, protocol, .. } = *ip;
    FragmentKey { source, destination, id, protocol: protocol.into(), direction: direction as u16 }
}

/// A later fragment has gone on untranslated.
pub struct Overtaken;

/// For a first fragment.
#[inline(never)]
pub fn remember(ctx: &PacketContext, direction: Direction) -> Result<(), Overtaken> {
    let key = key(&ctx.packet.ip, direction);
    if ctx.translated == ctx.packet.tuple {
        // The id may have been a translated datagram's before.
        let _ = maps::fragments.remove(key);
        return Ok(());
    }
    let note = FragmentKey { direction: OVERTAKEN, ..key };
    let is_overtaken = direction == Direction::Ingress && route(&note, ctx.now).is_some();
    let is_wrapped = ctx.redirect == PacketContext::WRAP;
    let destination = if is_wrapped { &ctx.node } else { &ctx.translated.destination };
    let (source, destination) = (ctx.translated.source, words::copy(destination));
    let route =
        FragmentRoute { source, destination, expires: ctx.now + SECONDS, redirect: ctx.redirect };
    if maps::fragments.insert(key, route, BPF_ANY.into()).is_err() {
        maps::count(Counter::Forgotten);
    }
    if is_overtaken {
        maps::count(Counter::Reordered);
        return Err(Overtaken);
    }
    Ok(())
}

/// Sets the fragment's new addresses, if its datagram has any.
#[inline(never)]
pub fn recall(ctx: &mut PacketContext, direction: Direction) -> bool {
    let key = key(&ctx.packet.ip, direction);
    let Some(route) = route(&key, ctx.now) else {
        if direction == Direction::Ingress {
            let note = FragmentRoute { expires: ctx.now + 2, ..FragmentRoute::new_zeroed() };
            let key = FragmentKey { direction: OVERTAKEN, ..key };
            let _ = maps::fragments.insert(key, note, BPF_ANY.into());
        }
        return false;
    };
    (ctx.translated.source, ctx.translated.destination, ctx.redirect) =
        (route.source, route.destination, route.redirect);
    ctx.node = words::copy(&route.destination);
    true
}

#[inline(always)]
fn route(key: &FragmentKey, now: u32) -> Option<&'static FragmentRoute> {
    // SAFETY: an element is recycled only when it is the oldest, and this lookup makes it the newest.
    unsafe { maps::fragments.get(key) }.filter(|route| route.expires > now)
}
