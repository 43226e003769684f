//! Runs jobs through four stages: two that any worker may do, each followed by one that sees the jobs in order.
//!
//! All workers are alike, and there is no thread for any one stage. Each takes whatever work is ready, from the latest
//! stage that has any, since finishing a job frees its memory. So one thread can do everything, and no thread is idle
//! while there is work. A worker begins a new job only if few enough are under way, which bounds memory when one job is
//! slow.
//!
//! One lock guards all queues. It is never held during a stage.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use anyhow::Result;

/// The stages. Each worker has a `Worker` of its own.
pub trait Stages: Sync {
    type Worker;
    type Input;
    type Decoded: Send;
    type Assembled: Send;
    type Encoded: Send;

    fn worker(&self) -> Self::Worker;
    fn decode(&self, worker: &mut Self::Worker, input: Self::Input) -> Result<Self::Decoded>;
    /// Called in order, and never twice at once.
    fn assemble(&self, decoded: Self::Decoded) -> Result<Self::Assembled>;
    fn encode(&self, assembled: Self::Assembled) -> Result<Self::Encoded>;
    /// Called in order, and never twice at once.
    fn write(&self, encoded: Self::Encoded) -> Result<()>;
}

/// Jobs that wait for an ordered stage, by their number. The next one is absent while a worker has it.
struct Ordered<T> {
    waiting: BTreeMap<usize, T>,
    next: usize,
}

impl<T> Ordered<T> {
    fn new() -> Self {
        Self { waiting: BTreeMap::new(), next: 0 }
    }
}

struct State<S: Stages, I> {
    /// Absent while a worker reads, and after the last.
    inputs: Option<I>,
    /// How many inputs have been read.
    begun: usize,
    is_exhausted: bool,
    /// Errors wait for their turn too, so that the one reported does not depend on the number of workers.
    decoded: Ordered<Result<S::Decoded>>,
    assembled: VecDeque<(usize, S::Assembled)>,
    encoded: Ordered<S::Encoded>,
    error: Option<anyhow::Error>,
}

struct Shared<S: Stages, I> {
    state: Mutex<State<S, I>>,
    changed: Condvar,
}

/// Runs all inputs through the stages on `jobs` threads, this one included. More inputs in flight let the others go on
/// past a slow one, and take more memory.
pub fn run<S: Stages, I: Iterator<Item = Result<S::Input>> + Send>(
    stages: &S,
    inputs: I,
    jobs: usize,
    most_in_flight: usize,
) -> Result<()> {
    let state = State::<S, I> {
        inputs: Some(inputs),
        begun: 0,
        is_exhausted: false,
        decoded: Ordered::new(),
        assembled: VecDeque::new(),
        encoded: Ordered::new(),
        error: None,
    };
    let shared = Shared { state: Mutex::new(state), changed: Condvar::new() };
    let work = || {
        let _fail_on_panic = FailOnPanic(&shared);
        if let Err(error) = shared.work(stages, most_in_flight) {
            shared.fail(error);
        }
    };
    std::thread::scope(|scope| {
        // Fewer threads than were asked for do the same work.
        for _ in 1..jobs {
            if ptrec_cli::thread_builder().and_then(|builder| builder.spawn_scoped(scope, work)).is_err() {
                break;
            }
        }
        work();
    });
    shared.lock().error.take().map_or(Ok(()), Err)
}

impl<S: Stages, I: Iterator<Item = Result<S::Input>>> Shared<S, I> {
    fn work(&self, stages: &S, most_in_flight: usize) -> Result<()> {
        // A worker's tables are large, so it gets them only if it has something to decode.
        let mut worker = None;
        let mut guard = self.lock();
        while guard.error.is_none() && !(guard.is_exhausted && guard.encoded.next == guard.begun) {
            let state = &mut *guard;
            if let Some(encoded) = state.encoded.waiting.remove(&state.encoded.next) {
                drop(guard);
                stages.write(encoded)?;
                guard = self.lock();
                guard.encoded.next += 1;
            } else if let Some(decoded) = state.decoded.waiting.remove(&state.decoded.next) {
                let number = state.decoded.next;
                drop(guard);
                let assembled = stages.assemble(decoded?)?;
                guard = self.lock();
                guard.assembled.push_back((number, assembled));
                guard.decoded.next += 1;
            } else if let Some((number, assembled)) = state.assembled.pop_front() {
                drop(guard);
                let encoded = stages.encode(assembled)?;
                guard = self.lock();
                guard.encoded.waiting.insert(number, encoded);
            } else if let Some(mut inputs) =
                state.inputs.take_if(|_| state.begun < state.encoded.next + most_in_flight)
            {
                let number = state.begun;
                drop(guard);
                let input = inputs.next();
                guard = self.lock();
                guard.is_exhausted = input.is_none();
                if let Some(input) = input {
                    guard.inputs = Some(inputs);
                    guard.begun = number + 1;
                    drop(guard);
                    self.changed.notify_one();
                    let decoded = input.and_then(|input| {
                        stages.decode(worker.get_or_insert_with(|| stages.worker()), input)
                    });
                    guard = self.lock();
                    guard.decoded.waiting.insert(number, decoded);
                }
            } else {
                guard = self.changed.wait(guard).unwrap_or_else(PoisonError::into_inner);
                continue;
            }
            self.changed.notify_all();
        }
        Ok(())
    }
}

impl<S: Stages, I> Shared<S, I> {
    fn lock(&self) -> MutexGuard<'_, State<S, I>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn fail(&self, error: anyhow::Error) {
        self.lock().error.get_or_insert(error);
        self.changed.notify_all();
    }
}

/// Keeps the other workers from waiting forever for one that panicked.
struct FailOnPanic<'a, S: Stages, I>(&'a Shared<S, I>);

impl<S: Stages, I> Drop for FailOnPanic<'_, S, I> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.fail(anyhow::anyhow!("a worker panicked"));
        }
    }
}
