//! Streams, events and graphs.
//!
//! Work runs only when the host waits for it, which is the latest that it may. So pinned memory that is reused or read
//! too soon gives a wrong result.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::thread::ThreadId;

use super::collectives::Collective;
use super::state::{Code, Device, Outcome, invalid};
use crate::memory::User;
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
    Collective(Collective),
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
    pub(super) gpu: usize,
    /// The thread that made it.
    pub(super) maker: Option<ThreadId>,
    pub(super) pending: VecDeque<Work>,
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

impl Stream {
    pub(super) fn new(gpu: usize) -> Self {
        Self { gpu, maker: Some(std::thread::current().id()), ..Self::default() }
    }

    pub(super) fn is_capturing(&self) -> bool {
        self.capture.is_some()
    }

    /// Takes the next work off the queue, as done.
    pub(super) fn pop(&mut self) -> Work {
        let work = self.pending.pop_front().expect("it has work");
        self.done += 1;
        self.follows_kernel = matches!(work, Work::Launch(_));
        work
    }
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

    /// The last stream that this thread made on a GPU.
    pub(super) fn own_stream(&self, gpu: usize) -> Option<&Stream> {
        self.streams.iter().rfind(|stream| stream.gpu == gpu && stream.maker == Some(std::thread::current().id()))
    }

    pub(super) fn check_context(&mut self, stream: usize) -> Outcome {
        let (gpu, current) = (self.stream(stream)?.gpu, self.current);
        if gpu != current {
            return Err(invalid(format!(
                "wrong device: the stream is on GPU {gpu}, and the context is that of GPU {current}"
            )));
        }
        Ok(())
    }

    /// Makes the next uses of memory this stream's.
    pub(super) fn act_as(&mut self, stream: usize) {
        self.global.user = User { gpu: self.streams[stream].gpu, stream };
    }

    pub(super) fn enqueue(&mut self, stream: usize, work: Work) -> Outcome {
        if let Work::Free(_) = work {
            self.refuse_in_capture(Some(stream), "freeing memory")?;
        } else {
            self.check_context(stream)?;
        }
        if let Work::Collective(collective) = &work
            && !self.streams[stream].is_capturing()
        {
            self.announce(stream, collective)?;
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
        let gpu = own.gpu;
        let must_wait = own.done < end;
        let drains = must_wait && !own.pending.iter().skip(end - own.done).any(|work| matches!(work, Work::Launch(_)));
        while self.streams[stream].done < end && self.gpus[gpu].fault.is_none() {
            let has_moved = match self.streams[stream].pending[0] {
                Work::Collective(collective) => self.try_collective(stream, collective),
                _ => self.run_next(stream),
            };
            if !has_moved {
                return Err((Code::Blocked, String::new()));
            }
        }
        self.streams[stream].counters.round_trips += u64::from(must_wait);
        self.streams[stream].counters.drains += u64::from(drains);
        self.gpus[gpu].fault.clone().map_or(Ok(()), |fault| Err((Code::LaunchFailed, fault)))
    }

    /// Runs a stream's next work, which is no collective. False if its GPU has faulted or hangs, so that it cannot.
    pub(super) fn run_next(&mut self, stream: usize) -> bool {
        let gpu = self.streams[stream].gpu;
        if self.gpus[gpu].hangs || self.gpus[gpu].fault.is_some() {
            return false;
        }
        self.progress += 1;
        let work = self.streams[stream].pending[0].clone();
        self.gpus[gpu].fault = self.run(stream, &work).err();
        if !self.gpus[gpu].hangs {
            self.streams[stream].pop();
        }
        true
    }

    pub(super) fn synchronize(&mut self, stream: usize) -> Outcome {
        self.refuse_in_capture(Some(stream), "waiting for the stream")?;
        self.record(stream).and_then(|event| self.wait_for(event))?;
        self.act_as(stream);
        Ok(())
    }

    fn run(&mut self, stream: usize, work: &Work) -> Result<(), String> {
        self.act_as(stream);
        let gpu = self.streams[stream].gpu;
        match *work {
            Work::Launch(ref queued) => self.run_launch(stream, queued),
            Work::Upload(to, from) => {
                self.streams[stream].counters.uploaded += from.1 as u64;
                self.global.write(to, super::state::pinned(&mut self.pinned, from).ok_or(FREED)?)
            }
            Work::Download(to, from) => {
                self.global.read(from, super::state::pinned(&mut self.pinned, to).ok_or(FREED)?)
            }
            Work::Copy { to, from, len } => {
                let mut bytes = vec![0; len];
                self.global.read(from, &mut bytes).and_then(|()| self.global.write(to, &bytes))
            }
            Work::Set { to, value, len } => self.global.write(to, &vec![value; len]),
            Work::Free(address) => self.global.free(address).map(|bytes| self.gpus[gpu].used -= bytes),
            Work::Collective(_) => unreachable!("the ranks run one together"),
        }
    }

    fn run_launch(&mut self, stream: usize, queued: &Queued) -> Result<(), String> {
        let gpu = self.streams[stream].gpu;
        self.gpus[gpu].launches += 1;
        self.streams[stream].counters.launches += 1;
        if self.settings.is_faulty(gpu) {
            self.inject_faults(gpu, queued)?;
        }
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

    fn inject_faults(&mut self, gpu: usize, queued: &Queued) -> Result<(), String> {
        let name = &queued.kernel.name;
        let is_named = |start: &Option<String>| start.as_ref().is_some_and(|start| name.starts_with(start));
        let launch = self.gpus[gpu].launches;
        self.gpus[gpu].hangs |= launch == self.settings.hang_launch || is_named(&self.settings.hang_kernel);
        if is_named(&self.settings.crash_kernel) {
            std::process::exit(70);
        }
        let fails_early = queued.overlaps && self.settings.fail_early_launch != 0;
        if launch == self.settings.fail_launch || is_named(&self.settings.fail_kernel) || fails_early {
            return Err(format!("an injected fault in {name}"));
        }
        Ok(())
    }
}

const FREED: &str = "pinned memory was freed before its copy had run";
