//! The formats of a trace's tracepoints.

use ptrec_events::{Tracepoint, Value};
use ptrec_trace::{Trace, TracepointHit};
use serde_json::{Map, json};

pub(crate) struct Tracepoints(Vec<Tracepoint>);

impl Tracepoints {
    /// The events of one whose format is damaged are shown as bytes.
    pub fn of_trace(trace: &Trace) -> Self {
        let formats = trace.info().tracepoints.iter();
        let mut all: Vec<_> =
            formats.filter_map(|(name, format)| Tracepoint::parse(name, format).ok()).collect();
        all.sort_by_key(|it| it.id);
        Self(all)
    }

    pub fn all(&self) -> &[Tracepoint] {
        &self.0
    }

    pub fn of(&self, hit: &TracepointHit) -> Option<&Tracepoint> {
        self.0.get(self.0.binary_search_by_key(&Tracepoint::id_of(&hit.data)?, |it| it.id).ok()?)
    }

    pub fn name(&self, hit: &TracepointHit) -> &str {
        self.of(hit).map_or("unknown", |it| &it.name)
    }

    pub fn text(&self, hit: &TracepointHit) -> String {
        self.of(hit)
            .map_or_else(|| format!("unknown tracepoint {}", hex::encode(&hit.data)), |it| it.describe(hit))
    }

    /// Two JSON objects with its fields: as people read them, and as the kernel wrote them.
    pub fn fields(&self, hit: &TracepointHit) -> (serde_json::Value, serde_json::Value) {
        let number =
            |number: i128| i64::try_from(number).map_or_else(|_| json!(number as u64), |it| json!(it));
        let mut texts = Map::new();
        let mut values = Map::new();
        if let Some(tracepoint) = self.of(hit) {
            for (field, value) in tracepoint.values(&hit.data) {
                texts.insert(field.name.clone(), tracepoint.text(field, &value, hit).into());
                let value = match value {
                    Value::Number(it) => number(it),
                    Value::Text(text) => text.into(),
                    Value::Array(items) => items.into_iter().map(number).collect(),
                };
                values.insert(field.name.clone(), value);
            }
        }
        (texts.into(), values.into())
    }
}
