//! The frame decoder on hostile input. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` make a longer or
//! another run.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde::Serialize;
use serde::de::DeserializeOwned;
use subvisor_protocol::codec::{Decoder, MAX_FRAME_BYTES, encode};
use subvisor_protocol::greeting::Greeting;
use subvisor_protocol::job::{Ending, Notice, Order};
use subvisor_protocol::messages::{Call, Control, Reply, Request, Submission};
use subvisor_protocol::{CallId, Code, Reason, RunId, TaskId, TaskSpec, World};

/// serde reserves up to this for a list, whatever length it declares.
const MAX_ALLOCATION: usize = 1 << 20;

thread_local!(static LARGEST: Cell<usize> = const { Cell::new(0) });

struct Measuring;

// SAFETY: every call is passed on unchanged, and the cell neither allocates nor has a destructor.
unsafe impl GlobalAlloc for Measuring {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.set(LARGEST.get().max(layout.size()));
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Measuring = Measuring;

fn call(request: Request) -> Call {
    Call { id: CallId(7), resent: true, session: "a-session".to_owned().try_into().ok(), request }
}

fn valid_frames() -> Vec<Vec<u8>> {
    let run = RunId { task: TaskId(41), run: 2 };
    let world = World { env: vec![("NAME".into(), "value".into())], ..World::default() };
    let tasks = vec![TaskSpec::command(["sh", "-c", "true"]); 2];
    let submission =
        Submission { world, tasks, foreground: true, batch: Some(Default::default()), tool_call: None };
    let ending = Ending {
        failure: Some(Reason::Exit.because("It exited 3.")),
        survivors: vec![9],
        ..Ending::default()
    };
    let frames = [
        encode(&call(Request::Submit(submission.into()))),
        encode(&call(Request::Resolve("t-k3".into()))),
        encode(&call(Request::Control(Control::Send { task: run.task, text: "héllo".into() }))),
        encode(&call(Request::Control(Control::Acknowledge(vec![run; 3])))),
        encode(&call(Request::Control(Control::Join { timeout: Some(Duration::MAX) }))),
        encode(&Reply::Refused(Code::Busy.because("try again"))),
        encode(&Reply::Watching(vec![run])),
        encode(&Order::Message(CallId(7), "text".into())),
        encode(&Notice::Report(Box::default())),
        encode(&Notice::Ended(ending.into())),
    ];
    frames.into_iter().map(Result::unwrap).collect()
}

fn framed(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_le_bytes(), body].concat()
}

/// A valid body with pieces replaced, often by a large declared length, under a header that fits it.
fn mutated_frame() -> impl Strategy<Value = Vec<u8>> {
    let declared_length = prop_oneof![
        (0..1u32 << 28).prop_map(|length| [&[252][..], &length.to_le_bytes()].concat()),
        any::<u64>().prop_map(|length| [&[253][..], &length.to_le_bytes()].concat()),
    ];
    let edit =
        (any::<Index>(), 0..3usize, prop_oneof![vec(any::<u8>(), 0..3), vec(0..12u8, 1), declared_length]);
    (select(valid_frames()), vec(edit, 0..4)).prop_map(|(frame, edits)| {
        let mut body = frame[4..].to_vec();
        for (at, removed, added) in edits {
            let at = at.index(body.len() + 1);
            body.splice(at..body.len().min(at + removed), added);
        }
        framed(&body)
    })
}

/// Each message encoded anew, and whether the stream was found beyond repair.
fn decode<T: Serialize + DeserializeOwned>(stream: &[u8], chunk_sizes: &[usize]) -> (Vec<Vec<u8>>, bool) {
    let (mut decoder, mut messages, mut rest) = (Decoder::default(), Vec::new(), stream);
    for &size in chunk_sizes.iter().cycle() {
        let chunk;
        (chunk, rest) = rest.split_at(size.min(rest.len()));
        decoder.feed(chunk);
        while let Some(message) = decoder.message::<T>().transpose() {
            let Ok(message) = message else { return (messages, true) };
            messages.push(encode(&message).unwrap());
        }
        if rest.is_empty() {
            break;
        }
    }
    (messages, false)
}

fn check(stream: &[u8], chunk_sizes: &[usize]) -> Result<(), TestCaseError> {
    LARGEST.set(0);
    for decode in [decode::<Call>, decode::<Reply>, decode::<Order>, decode::<Notice>] {
        prop_assert_eq!(decode(stream, chunk_sizes), decode(stream, &[usize::MAX]));
    }
    prop_assert!(
        LARGEST.get() <= MAX_ALLOCATION,
        "{} bytes made it allocate {}",
        stream.len(),
        LARGEST.get()
    );
    Ok(())
}

fn config() -> ProptestConfig {
    let config = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
    let rng_seed = if config.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { config.rng_seed };
    ProptestConfig { rng_seed, ..config }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn mutated_frames_cost_little_and_mean_the_same_however_they_are_cut(
        frames in vec(mutated_frame(), 1..4),
        chunk_sizes in vec(1..40usize, 1..8),
    ) {
        check(&frames.concat(), &chunk_sizes)?;
    }

    #[test]
    fn random_bytes_cost_little_and_mean_the_same_however_they_are_cut(
        bytes in vec(prop_oneof![any::<u8>(), 0..12u8], 0..100),
        chunk_sizes in vec(1..40usize, 1..8),
    ) {
        check(&bytes, &chunk_sizes)?;
        check(&framed(&bytes), &chunk_sizes)?;
        if let Some(greeting) = bytes.first_chunk() {
            prop_assert!(Greeting::parse(*greeting).is_err());
        }
    }

    #[test]
    fn valid_frames_arrive_whole_however_they_are_cut(
        texts in vec(".{0,300}", 1..6),
        chunk_sizes in vec(1..400usize, 1..8),
    ) {
        let frames: Vec<_> = texts.into_iter().map(|text| encode(&call(Request::Resolve(text))).unwrap()).collect();
        prop_assert_eq!(decode::<Call>(&frames.concat(), &chunk_sizes), (frames, false));
    }
}

#[test]
fn a_header_reserves_nothing_and_one_over_the_limit_is_refused_at_once() {
    let header = |length: usize| (length as u32).to_le_bytes();
    check(&header(MAX_FRAME_BYTES), &[1]).unwrap();
    assert_eq!(decode::<Call>(&header(MAX_FRAME_BYTES), &[4]), (vec![], false));
    assert_eq!(decode::<Call>(&header(MAX_FRAME_BYTES + 1), &[4]), (vec![], true));
}

#[test]
fn a_string_reserves_no_more_than_its_frame_could_hold() {
    let mut frame = encode(&call(Request::Resolve(String::new()))).unwrap();
    frame.pop();
    check(&framed(&[&frame[4..], &[252], &(200u32 << 20).to_le_bytes()].concat()), &[usize::MAX]).unwrap();
}

#[test]
fn a_frame_of_nothing_but_small_wide_numbers_is_within_the_limit() {
    let frame = encode(&vec![0u128; 1000]).unwrap();
    assert_eq!(decode::<Vec<u128>>(&frame, &[usize::MAX]), (vec![frame], false));
}
