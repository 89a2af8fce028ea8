//! Streams, events and graphs.
//!
//! Work runs only when the host waits for it, which is the latest that it may. So pinned memory that is reused or read
//! too soon gives a wrong result.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::thread::ThreadId;

use super::state::{Code, Device, Outcome, invalid};
use crate::{Counters, Kernel, Launch};

#[derive(Clone)]
pub(super) enum Work {
    Launch(Arc<Queued>),
    /// From pinned memory to the device, and back. The host's side is an address and a length.
    Upload(u64, (usize, usize)),
    Download((usize, usize), u64),
    Copy {
        to: u64,
        from: u64,
        len: usize,
    },
    Set {
        to: u64,
        value: u8,
        len: usize,
    },
    Free(u64),
}

/// A launch with a copy of its parameters.
pub(super) struct Queued {
    pub(super) kernel: Arc<Kernel>,
    pub(super) grid: [u32; 3],
    pub(super) block: [u32; 3],
    pub(super) shared: usize,
    pub(super) overlaps: bool,
    pub(super) parameters: Vec<Vec<u8>>,
}

impl Queued {
    pub(super) fn with_launch<T>(&self, follows_kernel: bool, body: impl FnOnce(Launch<'_>) -> T) -> T {
        let &Self { grid, block, shared, overlaps, .. } = self;
        let parameters = Vec::from_iter(self.parameters.iter().map(Vec::as_slice));
        body(Launch { grid, block, shared, overlaps: overlaps && follows_kernel, parameters: &parameters })
    }
}

#[derive(Default)]
pub(super) struct Stream {
    pending: VecDeque<Work>,
    /// How much work has run, which is also how events name their place.
    done: usize,
    follows_kernel: bool,
    capture: Option<Capture>,
    pub(super) counters: Counters,
    /// See [`crate::pipeline_laps`].
    pub(super) pipeline_laps: HashMap<String, u32>,
    /// See [`crate::block_traffic`].
    pub(super) block_traffic: HashMap<String, [u64; 2]>,
}

struct Capture {
    thread: ThreadId,
    work: Vec<Work>,
    /// What broke it.
    spoiled: Option<String>,
}

/// A stream, and how much of its work comes before the event. That is `None` if the event was recorded in a capture.
pub(super) type Event = (usize, Option<usize>);

impl Device {
    pub(super) fn stream(&mut self, handle: usize) -> Outcome<&mut Stream> {
        self.streams.get_mut(handle).ok_or_else(|| invalid("no such stream".into()))
    }

    pub(super) fn enqueue(&mut self, stream: usize, work: Work) -> Outcome {
        if let Work::Free(_) = work {
            self.refuse_in_capture(Some(stream), "freeing memory")?;
        }
        let stream = self.stream(stream)?;
        match &mut stream.capture {
            Some(Capture { spoiled: Some(cause), .. }) => return Err((Code::CaptureInvalidated, cause.clone())),
            Some(capture) => capture.work.push(work),
            None => stream.pending.push_back(work),
        }
        Ok(())
    }

    /// Spoils the capture of this stream, or if none is given, any that this thread began.
    pub(super) fn refuse_in_capture(&mut self, stream: Option<usize>, what: &str) -> Outcome {
        let thread = std::thread::current().id();
        let cause = format!("{what} is not allowed during a capture");
        let captures =
            self.streams.iter_mut().enumerate().filter_map(|(handle, own)| Some((handle, own.capture.as_mut()?)));
        let mut affected =
            captures.filter(|(handle, capture)| stream.map_or(capture.thread == thread, |stream| stream == *handle));
        let Some((_, capture)) = affected.next() else { return Ok(()) };
        capture.spoiled.get_or_insert(cause.clone());
        Err((Code::CaptureUnsupported, cause))
    }

    pub(super) fn begin_capture(&mut self, stream: usize) -> Outcome {
        match self.stream(stream)? {
            _ if stream == 0 => Err((Code::CaptureUnsupported, "the default stream cannot be captured".into())),
            Stream { capture: Some(_), .. } => Err((Code::IllegalState, "the stream is already being captured".into())),
            Stream { capture, .. } => {
                *capture = Some(Capture { thread: std::thread::current().id(), work: Vec::new(), spoiled: None });
                Ok(())
            }
        }
    }

    pub(super) fn end_capture(&mut self, stream: usize) -> Outcome<Vec<Work>> {
        match self.stream(stream)?.capture.take() {
            None => Err((Code::IllegalState, "the stream is not being captured".into())),
            Some(Capture { thread, .. }) if thread != std::thread::current().id() => {
                Err((Code::CaptureWrongThread, "a capture must end on the thread that began it".into()))
            }
            Some(Capture { spoiled: Some(cause), .. }) => Err((Code::CaptureInvalidated, cause)),
            Some(Capture { work, .. }) => {
                self.stream(stream)?.counters.graph_captures += 1;
                Ok(work)
            }
        }
    }

    pub(super) fn record(&mut self, handle: usize) -> Outcome<Event> {
        let stream = self.stream(handle)?;
        Ok((handle, stream.capture.is_none().then_some(stream.done + stream.pending.len())))
    }

    pub(super) fn wait_for(&mut self, (stream, end): Event) -> Outcome {
        let Some(end) = end else {
            // Like any other wait, it spoils the capture if that is still open.
            let _ = self.refuse_in_capture(Some(stream), "waiting for a captured event");
            return Err((Code::CapturedEvent, "the event was recorded during a capture".into()));
        };
        let own = self.stream(stream)?;
        if own.done < end {
            own.counters.round_trips += 1;
            let mut later = own.pending.iter().skip(end - own.done);
            own.counters.drains += u64::from(!later.any(|work| matches!(work, Work::Launch(_))));
        }
        while self.streams[stream].done < end {
            let work = self.streams[stream].pending.pop_front().expect("it was recorded");
            self.streams[stream].done += 1;
            if self.fault.is_none() {
                self.fault = self.run(stream, &work).err();
            }
            self.streams[stream].follows_kernel = matches!(work, Work::Launch(_));
        }
        self.fault.clone().map_or(Ok(()), |fault| Err((Code::LaunchFailed, fault)))
    }

    pub(super) fn synchronize(&mut self, stream: usize) -> Outcome {
        self.refuse_in_capture(Some(stream), "waiting for the stream")?;
        self.record(stream).and_then(|event| self.wait_for(event))
    }

    fn run(&mut self, stream: usize, work: &Work) -> Result<(), String> {
        match *work {
            Work::Launch(ref queued) => self.run_launch(stream, queued),
            Work::Upload(to, from) => self.global.write(to, super::state::pinned(&mut self.pinned, from).ok_or(FREED)?),
            Work::Download(to, from) => {
                self.global.read(from, super::state::pinned(&mut self.pinned, to).ok_or(FREED)?)
            }
            Work::Copy { to, from, len } => {
                let mut bytes = vec![0; len];
                self.global.read(from, &mut bytes).and_then(|()| self.global.write(to, &bytes))
            }
            Work::Set { to, value, len } => self.global.write(to, &vec![value; len]),
            Work::Free(address) => self.global.free(address).map(|bytes| self.used -= bytes),
        }
    }

    fn run_launch(&mut self, stream: usize, queued: &Queued) -> Result<(), String> {
        self.launches += 1;
        self.streams[stream].counters.launches += 1;
        self.inject_faults(queued)?;
        if self.settings.run_kernels != 0 {
            let stream = &mut self.streams[stream];
            queued.with_launch(stream.follows_kernel, |launch| launch.run(&queued.kernel, &mut self.global))?;
            stream.counters.bytes += self.global.traffic;
            let blocks: u32 = queued.grid.iter().product();
            let traffic = [self.global.busiest_block, self.global.traffic / u64::from(blocks)];
            stream.block_traffic.insert(queued.kernel.name.clone(), traffic);
            if blocks as usize >= self.settings.multiprocessors {
                let laps = stream.pipeline_laps.entry(queued.kernel.name.clone()).or_default();
                *laps = self.global.pipeline_laps.max(*laps);
            }
        }
        Ok(())
    }

    fn inject_faults(&self, queued: &Queued) -> Result<(), String> {
        let name = &queued.kernel.name;
        let is_named = |start: &Option<String>| start.as_ref().is_some_and(|start| name.starts_with(start));
        while is_named(&self.settings.hang_kernel) {
            std::thread::park();
        }
        if is_named(&self.settings.crash_kernel) {
            std::process::exit(70);
        }
        let fails_early = queued.overlaps && self.settings.fail_early_launch != 0;
        if self.launches == self.settings.fail_launch || is_named(&self.settings.fail_kernel) || fails_early {
            return Err(format!("an injected fault in {name}"));
        }
        Ok(())
    }
}

const FREED: &str = "pinned memory was freed before its copy had run";
