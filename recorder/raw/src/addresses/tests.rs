use super::*;

/// Logs a pointer and an index. Its words are `[pointer + 8]`, `fs:[0x28]` and `[pointer + 4 * (i32)index]`.
fn recipe() -> Recipe {
    let [pointer, index] = [0, 1].map(|value| Slot::of_value(value).unwrap());
    let extended =
        Operation { sum: Sum { base: index, ..Sum::default() }, left: 32, right: 32, mask: u64::MAX };
    let words = vec![
        Sum { base: pointer, constant: 8, ..Sum::default() },
        Sum { base: Slot::FS, constant: 0x28, ..Sum::default() },
        Sum { base: pointer, index: Slot::of_result(0).unwrap(), factor: 4, constant: 0 },
    ];
    Recipe { values: 2, operations: vec![extended], words }
}

/// Adds a run that logs these values: one for the recipe's first two words, or two for all of it.
fn run(writer: &mut PieceWriter, values: &[u64]) {
    let count = values.len() as u8;
    let (key, prefix) =
        (PrefixKey(count.into()), Prefix { values: count, operations: count - 1, words: count + 1 });
    let defined = writer
        .defined(key)
        .unwrap_or_else(|| writer.define(key, prefix, RecipeKey(0), &EncodedRecipe::new(&recipe())));
    writer.add(defined, values.iter().copied()).unwrap();
}

fn words_of(piece: &AddressPiece) -> Vec<u64> {
    let mut words = Vec::new();
    piece.expand(&mut words).unwrap();
    words
}

fn sample() -> AddressPiece {
    let mut writer = PieceWriter::default();
    writer.begin_period(StreamOffset(0));
    writer.set_segment_bases(SegmentBases { fs: 0x7000, gs: 0 });
    run(&mut writer, &[1000, 0xffff_fffe]);
    writer.add_literal(&[u64::MAX, 5]);
    writer.set_segment_bases(SegmentBases { fs: 0x9000, gs: 0 });
    run(&mut writer, &[992]);
    writer.take().unwrap()
}

#[test]
fn recipes_and_literals_give_their_words() {
    assert_eq!(words_of(&sample()), [1008, 0x7028, 992, u64::MAX, 5, 1000, 0x9028]);
}

#[test]
fn a_piece_reads_alone_and_says_where_its_period_stands() {
    let mut writer = PieceWriter::default();
    writer.set_segment_bases(SegmentBases { fs: 0x7000, gs: 0 });
    writer.begin_period(StreamOffset(16));
    run(&mut writer, &[1000]);
    writer.take().unwrap();
    run(&mut writer, &[2000, 1]);
    writer.begin_period(StreamOffset(40));
    writer.begin_period(StreamOffset(80));
    writer.add_literal(&[7]);

    let piece = writer.take().unwrap();
    let span = |psb, first, words| Span { psb: Some(StreamOffset(psb)), first, words };
    assert_eq!(piece.spans, [span(16, 2, 3), span(80, 0, 1)]);
    assert_eq!(words_of(&piece), [2008, 0x7028, 2004, 7]);
    assert_eq!(writer.take(), None);
}

#[test]
fn differences_of_every_size_come_back() {
    let numbers = (0..64).flat_map(|bit| [1u64 << bit, (1 << bit) - 1, u64::MAX >> bit, u64::MAX << bit]);
    let words: Vec<_> = numbers.flat_map(|number| [0, number]).collect();
    let mut writer = PieceWriter::default();
    writer.add_literal(&words);
    assert_eq!(words_of(&writer.take().unwrap()), words);
}

#[test]
fn a_damaged_body_gives_the_promised_number_of_words_or_none() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut refused = 0;
    for _ in 0..20_000 {
        let mut piece = sample();
        let at = random.usize(..piece.body.len());
        match random.u8(..3) {
            0 => piece.body.truncate(at),
            1 => piece.body.insert(at, random.u8(..)),
            _ => piece.body[at] = random.u8(..),
        }
        let mut words = vec![42];
        let expected = if piece.expand(&mut words).is_ok() { 8 } else { 1 };
        assert_eq!(words.len(), expected);
        refused += usize::from(expected == 1);
    }
    assert!(refused > 5000, "{refused}");
}
