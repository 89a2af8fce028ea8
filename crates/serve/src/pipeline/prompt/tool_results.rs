//! Ties tool results to their calls.
//!
//! Clients send results in the order in which their tools finished. Most formats show no ids, so a model goes by
//! position alone: the first result answers the first call.

use std::collections::{HashMap, VecDeque};

use hilt_protocol::conversation::{Message, Role};

/// The placeholder for a call that has no result, so that the next result is not attributed to it.
const NO_RESULT: &str = "[This call has no result.]";

/// A message with calls, and the results that answer them.
struct Exchange {
    /// One for each call.
    results: Vec<Option<Message>>,
    /// Results that follow the calls but match no call's id.
    strays: Vec<Message>,
    /// How many other messages come before the results.
    position: usize,
    has_results: bool,
}

#[derive(Clone, Copy)]
struct CallIndex {
    exchange: usize,
    call: usize,
}

/// The calls that a result with some id may answer, oldest first. The last one stays once it is answered.
struct OpenCalls {
    round: usize,
    calls: VecDeque<CallIndex>,
}

/// Gives the messages with each turn's results together, in the order of its calls, and before any later call.
///
/// A result answers the latest turn that has its id. Calls of one turn that share an id are answered in order, and a
/// second result for a call is joined to the first.
pub(super) fn in_call_order(messages: Vec<Message>) -> Vec<Message> {
    let mut others: Vec<Message> = Vec::new();
    // Each exchange comes with the index of its calls' message among the others.
    let mut exchanges: Vec<(usize, Exchange)> = Vec::new();
    let mut open: HashMap<String, OpenCalls> = HashMap::new();
    // Consecutive assistant messages count as one round, since some clients send each call in a separate message.
    let mut round = 0;

    for mut message in messages {
        round += usize::from(message.role != Role::Assistant);
        if message.role != Role::Tool {
            for (call, id) in message.tool_calls.iter().map(|call| &call.id).enumerate() {
                let same_id = open.entry(id.clone()).or_insert(OpenCalls { round, calls: VecDeque::new() });
                if same_id.round != round {
                    *same_id = OpenCalls { round, calls: VecDeque::new() };
                }
                same_id.calls.push_back(CallIndex { exchange: exchanges.len(), call });
            }
            if !message.tool_calls.is_empty() {
                exchanges.push((others.len(), Exchange::new(message.tool_calls.len(), others.len() + 1)));
            }
            others.push(message);
            continue;
        }

        let Some(index) = message.tool_call_id.as_ref().and_then(|id| open.get_mut(id)?.next()) else {
            match exchanges.last_mut().filter(|(_, exchange)| exchange.position == others.len()) {
                Some((_, exchange)) => exchange.strays.push(message),
                None => others.push(message),
            }
            continue;
        };
        let is_latest = index.exchange + 1 == exchanges.len();
        let (turn, exchange) = &mut exchanges[index.exchange];
        // A result that comes late stays where it is, as long as no other call lies between.
        if is_latest && !exchange.has_results && exchange.strays.is_empty() {
            exchange.position = others.len();
        }
        exchange.has_results = true;
        match &mut exchange.results[index.call] {
            Some(first) => {
                first.content.push('\n');
                first.push_content_of(message);
            }
            empty => {
                message.name = Some(others[*turn].tool_calls[index.call].name.clone());
                *empty = Some(message);
            }
        }
    }

    let results =
        exchanges.into_iter().map(|(turn, exchange)| (exchange.position, exchange.into_results(&others[turn])));
    let mut results: HashMap<usize, Vec<Message>> = results.collect();
    let mut ordered = Vec::new();
    for (index, message) in others.into_iter().enumerate() {
        ordered.push(message);
        ordered.extend(results.remove(&(index + 1)).into_iter().flatten());
    }
    ordered
}

impl OpenCalls {
    fn next(&mut self) -> Option<CallIndex> {
        if self.calls.len() > 1 { self.calls.pop_front() } else { self.calls.front().copied() }
    }
}

impl Exchange {
    fn new(calls: usize, position: usize) -> Self {
        Self { results: vec![None; calls], strays: Vec::new(), position, has_results: false }
    }

    fn into_results(mut self, turn: &Message) -> Vec<Message> {
        // With no id to go by, a result answers the first open call of the function that it names.
        let mut unanswered: HashMap<&str, VecDeque<usize>> = HashMap::new();
        for (index, call) in turn.tool_calls.iter().enumerate().filter(|(index, _)| self.results[*index].is_none()) {
            unanswered.entry(&call.name).or_default().push_back(index);
        }
        for stray in self.strays {
            match stray.name.as_deref().and_then(|name| unanswered.get_mut(name)?.pop_front()) {
                Some(index) => self.results[index] = Some(stray),
                None => self.results.push(Some(stray)),
            }
        }

        let needed = self.results.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        let placeholder = |index: usize| {
            let mut result = Message::new(Role::Tool, NO_RESULT);
            result.name = Some(turn.tool_calls[index].name.clone());
            result.tool_call_id = Some(turn.tool_calls[index].id.clone());
            result
        };
        let results = self.results.into_iter().take(needed).enumerate();
        results.map(|(index, result)| result.unwrap_or_else(|| placeholder(index))).collect()
    }
}
