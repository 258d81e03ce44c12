//! Compares one execution with the one-at-a-time orders: see "Overlapping calls" in docs/rules.md.

use std::collections::BTreeMap;

use crate::program::{Answer, Call, CallId, Outcome, Program, WaitId};
use crate::serial::{Order, Serial};

/// What a thread saw of one call.
#[derive(Debug)]
pub struct Seen {
    /// In a clocked program, how many calls of each thread had finished when this one began.
    pub follows: Vec<usize>,
    pub answer: Answer,
    /// What a cancellation was told.
    pub outcome: Outcome,
    /// The flush watermark just after the call.
    pub flushed: u64,
}

/// What the threads saw, and the state once they had all returned.
#[derive(Debug)]
pub struct Execution {
    pub calls: Vec<Vec<Seen>>,
    pub first_polls: BTreeMap<WaitId, Outcome>,
    pub wakes: BTreeMap<WaitId, usize>,
    pub outcomes: BTreeMap<WaitId, Outcome>,
    pub watermarks: [u64; 3],
    pub is_established: bool,
}

macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}

pub fn judge(program: &Program, orders: &[Order], execution: &Execution) -> Result<(), String> {
    let orders: Vec<_> = orders.iter().filter(|order| is_possible(order, execution)).collect();
    require!(!orders.is_empty(), "not justified: no order gives the answers of these calls");
    for (thread, calls) in program.threads.iter().enumerate() {
        for (index, &call) in calls.iter().enumerate() {
            judge_call(call, (thread, index), &orders, execution)?;
        }
    }
    let ends: Vec<_> = orders.iter().map(|order| &order.last().unwrap().state).collect();
    judge_marks(&ends, execution)?;
    execution.outcomes.keys().try_for_each(|&id| judge_wait(id, &ends, execution))
}

/// Whether `order` gives each call its answer, and keeps it after those that it saw finished.
fn is_possible(order: &Order, execution: &Execution) -> bool {
    order.iter().enumerate().all(|(place, step)| {
        let seen = &execution.calls[step.call.0][step.call.1];
        let had_finished = |(thread, index)| seen.follows.get(thread).is_some_and(|&n| index < n);
        seen.answer == step.answer && !order[place..].iter().any(|later| had_finished(later.call))
    })
}

fn judge_call(
    call: Call,
    id: CallId,
    orders: &[&Order],
    execution: &Execution,
) -> Result<(), String> {
    let Seen { flushed, outcome, .. } = execution.calls[id.0][id.1];
    // The watermark is read after the call and before the thread's next, whatever comes between.
    let readings = orders.iter().flat_map(|order| {
        let from_call = order.iter().skip_while(move |step| step.call != id);
        let until_next = from_call.take_while(move |step| step.call != (id.0, id.1 + 1));
        until_next.map(|step| step.state.watermarks[1])
    });
    let (least, most) = (readings.clone().min().unwrap(), readings.max().unwrap());
    require!(flushed <= most, "not justified: flush is {flushed} after {call:?}, above {most}");
    require!(flushed >= least, "not counted: flush is {flushed} after {call:?}, below {least}");
    if let Call::Cancel(wait) = call {
        require!(outcome == execution.outcomes[&wait], "wait {wait} has two outcomes");
    }
    Ok(())
}

fn judge_marks(ends: &[&Serial], execution: &Execution) -> Result<(), String> {
    for (level, name) in ["write", "flush", "apply"].into_iter().enumerate() {
        let actual = execution.watermarks[level];
        let most = ends.iter().map(|end| end.watermarks[level]).max().unwrap();
        require!(actual <= most, "not justified: {name} is {actual}, and no order passes {most}");
        let least = ends.iter().map(|end| end.watermarks[level]).min().unwrap();
        require!(actual >= least, "not complete: {name} is {actual}, and every order has {least}");
        // The answers fix the slots and the last policy, so all these orders end in one state.
        let due = if ends[0].is_closed { 0 } else { ends[0].decision()[level] };
        require!(actual >= due, "not complete: {name} is {actual}, but the last state gives {due}");
    }
    let actual = execution.is_established;
    let is_given = ends.iter().any(|end| end.is_established() == actual);
    require!(is_given, "not justified: established is {actual}, as in no order");
    Ok(())
}

fn judge_wait(id: WaitId, ends: &[&Serial], execution: &Execution) -> Result<(), String> {
    let (first_poll, outcome) = (execution.first_polls[&id], execution.outcomes[&id]);
    let is_given = ends.iter().any(|end| end.outcome(id) == outcome);
    require!(is_given, "not justified: wait {id} ends as {outcome:?}, as in no order");
    require!(first_poll.is_none() || first_poll == outcome, "wait {id} has two outcomes");
    let (wakes, due) = (execution.wakes[&id], usize::from(first_poll != outcome));
    require!(wakes == due, "not complete: wait {id} was woken {wakes} times, not {due}");
    Ok(())
}
