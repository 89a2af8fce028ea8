//! Admission control: cheap checks that a job is within the limits and that the queue has room for it.

use hilt_executor::{Class, QueuePolicy, Request};
use hilt_protocol::ApiError;

use super::memory::{MemoryBudget, ReplyMemory};
use super::queue::{Places, Queue};
use super::{Job, Prompt};
use crate::config::{LimitSettings, Settings};
use crate::telemetry::Caller;

/// The limit on logit biases, summed over a job's choices since each gets a copy. It is enough for one choice to bias
/// any model's whole vocabulary.
const MAX_LOGIT_BIASES: usize = 1 << 20;

#[derive(Clone)]
pub(super) struct Admission {
    pub(super) limits: LimitSettings,
    pub(super) slots: usize,
    pub(super) memory: MemoryBudget,
    uses_priority: bool,
    /// The choices that clients are waiting for, counted from before tokenization until their output has been read.
    in_flight: Queue,
    /// The queues for embedding and reranking inputs: below, at and above the default priority. One request can bring
    /// thousands of inputs, so bulk work would fill a queue that it shared with queries.
    inputs_in_flight: [Queue; 3],
}

/// A job's place in the queue, given up when dropped.
pub(super) struct QueuePermit {
    _places: Places,
    memory: MemoryBudget,
    caller: Caller,
}

impl Admission {
    /// `slots` is 0 if the executor does not report its number of sequence slots.
    pub(super) fn new(settings: &Settings, slots: usize, memory: MemoryBudget) -> Self {
        Self {
            limits: settings.limits,
            slots: if slots > 0 { slots } else { settings.engine.max_batch_size },
            memory,
            uses_priority: settings.engine.queue_policy != QueuePolicy::Fcfs,
            in_flight: Queue::default(),
            inputs_in_flight: Default::default(),
        }
    }

    pub(super) fn admit(&self, job: &Job) -> Result<Option<QueuePermit>, ApiError> {
        let choices = self.check(job)?;
        let capacity = self.capacity();
        // High-priority requests get extra capacity, so that a flood of ordinary ones cannot lock them out.
        let is_urgent = self.uses_priority && job.priority > Request::DEFAULT_PRIORITY;
        let capacity = capacity + if is_urgent { capacity.div_ceil(4) } else { 0 };
        self.join_queue((&self.in_flight, capacity), choices, job.class, &job.caller)
    }

    /// Admits a pooling job. Each input counts as one choice.
    pub(super) fn admit_inputs(
        &self,
        inputs: usize,
        class: Class,
        priority: f32,
        caller: &Caller,
    ) -> Result<Option<QueuePermit>, ApiError> {
        let level =
            usize::from(priority >= Request::DEFAULT_PRIORITY) + usize::from(priority > Request::DEFAULT_PRIORITY);
        self.join_queue((&self.inputs_in_flight[level], self.capacity()), inputs, class, caller)
    }

    fn capacity(&self) -> usize {
        self.slots + self.limits.max_queue_length
    }

    /// Probes and background work do not count against the queue: their callers limit them.
    fn join_queue(
        &self,
        (queue, capacity): (&Queue, usize),
        choices: usize,
        class: Class,
        caller: &Caller,
    ) -> Result<Option<QueuePermit>, ApiError> {
        if class != Class::Interactive {
            return Ok(None);
        }
        let places = queue.join(caller.tenant(), choices, capacity);
        let places = places.ok_or_else(|| ApiError::overloaded("the queue is full", "max_queue_length"))?;
        Ok(Some(QueuePermit { _places: places, memory: self.memory.clone(), caller: caller.clone() }))
    }

    /// Checks the limit on choices, and returns their total number.
    pub(super) fn check_choices(&self, prompts: usize, per_prompt: usize) -> Result<usize, ApiError> {
        let choices = prompts.saturating_mul(per_prompt);
        at_most("n", "the choices for a prompt", per_prompt, self.limits.max_n, "max_n")?;
        at_most("prompt", "the prompts times n", choices, self.limits.max_choices, "max_choices")?;
        Ok(choices)
    }

    /// Checks a job against the limits, and returns its number of choices.
    fn check(&self, job: &Job) -> Result<usize, ApiError> {
        let limits = &self.limits;
        let choices = self.check_choices(job.prompts.len(), job.choices)?;
        let longest_stop = job.stop.strings.iter().map(String::len).max().unwrap_or(0);
        at_most("stop", "the stop strings", job.stop.strings.len(), limits.max_stop_strings, "max_stop_strings")?;
        at_most("stop", "a stop string's bytes", longest_stop, limits.max_stop_string_bytes, "max_stop_string_bytes")?;
        for prompt in &job.prompts {
            self.check_prompt(prompt)?;
        }
        if choices == 0 {
            return Err(ApiError::invalid("prompt", "must not be empty"));
        }
        if job.sampling.logit_bias.len() * choices > MAX_LOGIT_BIASES {
            let cause = format!("its entries times the choices must be at most {MAX_LOGIT_BIASES}; split the request");
            return Err(ApiError::invalid("logit_bias", cause));
        }
        Ok(choices)
    }

    pub(super) fn check_prompt(&self, prompt: &Prompt) -> Result<(), ApiError> {
        let (Prompt::Chat { conversation, .. } | Prompt::Rendered { conversation, .. }) = prompt else { return Ok(()) };
        at_most("tools", "the tools", conversation.tools.len(), self.limits.max_tools, "max_tools")
    }
}

pub(super) fn at_most(param: &str, what: &str, count: usize, limit: usize, key: &str) -> Result<(), ApiError> {
    if count > limit {
        return Err(ApiError::invalid(param, format!("{what} must be at most {limit}, not {count}")).past(key));
    }
    Ok(())
}

impl QueuePermit {
    pub(super) fn reply_memory(&self) -> ReplyMemory {
        ReplyMemory::new(self.memory.clone(), self.caller.clone())
    }
}
