//! The agent with the API server aside: its watch of slices is fed recorded events, at our pace.
//! Every other request goes on to the real server.

use std::{
    io::{BufReader, Read as _, Write as _},
    net::{IpAddr, Shutdown, TcpListener, TcpStream},
    sync::mpsc::{self, Receiver, Sender},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use lab::{Api, Lab, Place, PodNetwork, objects, traffic};
use socket2::SockRef;

use crate::{
    control::{PROTOBUF, read_frame},
    figures::{Figures, Measure},
    fleet::{self, Fleet},
    kernel::{self, State},
    progress,
    scale::Scale,
    stage::{Contender, Stage},
};

/// Long enough for the agent to go back to sleep, as it would between real events.
const PAUSE: Duration = Duration::from_millis(2);
/// Far longer than a batch takes to write.
const LAST_BATCH: Duration = Duration::from_millis(300);

/// A slice's event in two versions, which differ in one endpoint's address.
struct Flip {
    frames: [Vec<u8>; 2],
    is_moved: bool,
}

impl Flip {
    /// `None` for a slice that is not the fleet's.
    fn new(frame: Vec<u8>) -> Option<Self> {
        let octet = |text: &[u8]| {
            let digits = text.strip_prefix(b"10.")?.strip_suffix(b".")?;
            str::from_utf8(digits).ok()?.parse::<u8>().ok().filter(|it| (128..136).contains(it))
        };
        let (at, octet) =
            frame.windows(7).enumerate().find_map(|(at, it)| Some((at, octet(it)?)))?;
        let mut moved = frame.clone();
        moved[at + 3..at + 6].copy_from_slice((octet + 8).to_string().as_bytes());
        Some(Self { frames: [frame, moved], is_moved: false })
    }

    fn next(&mut self) -> &[u8] {
        self.is_moved = !self.is_moved;
        &self.frames[usize::from(self.is_moved)]
    }
}

pub fn measure(lab: &Lab, scale: &Scale, fleet: Fleet, figures: &mut Figures) -> Result<()> {
    progress(&format!("{fleet}: replaying events to socklb"));
    let (mut flips, mut probe) = (Vec::new(), None);
    // A watch from version 0 begins with an event for each object.
    let mut recording =
        lab.api.stream(&format!("{}?watch=1&resourceVersion=0", objects::SLICES), PROTOBUF)?;
    for _ in 0..fleet.slices() {
        let (frame, name) = (read_frame(&mut recording)?, fleet::PROBE_SLICE.as_bytes());
        if frame.windows(name.len()).any(|it| it == name) {
            probe = Flip::new(frame);
        } else {
            flips.extend(Flip::new(frame));
        }
    }
    let mut probe = probe.context("the recording lacks the probe")?;

    let stage = Stage::new(lab, Contender::Socklb, PodNetwork::Routed, fleet)?;
    let listener = TcpListener::bind((Api::address().ip(), 0))?;
    let master = format!("--master=http://{}", listener.local_addr()?);
    let (sender, watches) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(|| {
            for client in listener.incoming().map_while(Result::ok) {
                let sender = sender.clone();
                // The agent reports whatever goes wrong here, and then the probe does not answer.
                scope.spawn(move || serve(&lab.api, client, &sender));
            }
        });
        let mut run = || {
            let _agent =
                stage.start_with(&[&master], scale.time_limit)?.context("socklb did not start")?;
            let mut watch: TcpStream = watches.recv_timeout(scale.time_limit)?;
            // The agent's start is over only once it has reported itself.
            thread::sleep(Duration::from_secs(1));
            let state = State::open(&stage)?;
            let (mut bare, arrivals) = bare_reader(&stage)?;
            for _ in 0..scale.events {
                let chosen = fastrand::usize(..flips.len());
                let sent = Instant::now();
                bare.write_all(&flips[chosen].frames[0])?;
                thread::sleep(PAUSE);
                let took = arrivals.recv_timeout(scale.time_limit)? - sent;
                figures.add(
                    Measure::EVENT_TO_KERNEL,
                    fleet,
                    Contender::NoProxy,
                    took.as_secs_f64() * 1e6,
                );
                let took = to_kernel(&mut watch, flips[chosen].next(), &state)?;
                figures.add(
                    Measure::EVENT_TO_KERNEL,
                    fleet,
                    Contender::Socklb,
                    took.as_secs_f64() * 1e6,
                );
            }
            for _ in (0..scale.starts).filter(|_| fleet.services >= scale.main_fleet.services) {
                let rate = flood(&mut watch, &mut flips, &mut probe, &stage, &state, scale)?;
                figures.add(Measure::CHURN, fleet, Contender::Socklb, rate);
            }
            anyhow::Ok(())
        };
        let outcome = run();
        SockRef::from(&listener).shutdown(Shutdown::Both)?;
        outcome
    })
}

/// A thread on node-a that only reads events, and says when it had each.
fn bare_reader(stage: &Stage) -> Result<(TcpStream, Receiver<Instant>)> {
    let listener = TcpListener::bind((Api::address().ip(), 0))?;
    let reader =
        traffic::connect_tcp(stage.host(Place::NodeA), listener.local_addr()?, traffic::PATIENCE)?;
    let ((writer, _), (sender, arrivals)) = (listener.accept()?, mpsc::channel());
    writer.set_nodelay(true)?;
    reader.set_read_timeout(None)?;
    let mut reader = BufReader::with_capacity(1 << 16, reader);
    thread::spawn(
        move || while read_frame(&mut reader).is_ok() && sender.send(Instant::now()).is_ok() {},
    );
    Ok((writer, arrivals))
}

/// From before the event is written to the socket, to the commit that the kernel's `state` shows.
fn to_kernel(watch: &mut TcpStream, frame: &[u8], state: &State) -> Result<Duration> {
    let sent = kernel::now()?;
    watch.write_all(frame)?;
    thread::sleep(PAUSE);
    lab::patiently("a commit", || state.committed()?.checked_sub(sent).context("there is none"))
}

/// Changes a second. Each slice changes once, so the agent can merge none with another.
fn flood(
    watch: &mut TcpStream,
    flips: &mut [Flip],
    probe: &mut Flip,
    stage: &Stage,
    state: &State,
    scale: &Scale,
) -> Result<f64> {
    let mut events = Vec::new();
    flips.iter_mut().chain([&mut *probe]).for_each(|it| events.extend_from_slice(it.next()));
    let original = IpAddr::from(fleet::probe_backend(0));
    let (began, sent) = (Instant::now(), kernel::now()?);
    watch.write_all(&events)?;
    stage
        .probe()?
        .wait(began, scale.time_limit, |it| (it != original) == probe.is_moved)?
        .context("the last change never arrived")?;
    // A batch is written in no order, so the probe may answer before its batch is whole.
    thread::sleep(LAST_BATCH);
    let took = state.committed()?.checked_sub(sent).context("there was no commit")?;
    Ok((flips.len() + 1) as f64 / took.as_secs_f64())
}

/// Answers one request. The watch of slices is handed to `watches`, and the others stay silent.
fn serve(api: &Api, client: TcpStream, watches: &Sender<TcpStream>) -> Result<()> {
    match api.relay(client)? {
        Some((path, watch)) if path.contains("/endpointslices") => watches.send(watch)?,
        Some((_, mut watch)) => ensure!(watch.read(&mut [0])? == 0, "the agent wrote to a watch"),
        None => {}
    }
    Ok(())
}
