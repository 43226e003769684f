//! A filter for one kind of event, with numbers in place of names.

use std::fmt;

use wildmatch::WildMatch;

use crate::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operator {
    Equal,
    NotEqual,
    Less,
    AtMost,
    Greater,
    AtLeast,
    SharesBits,
    Matches,
}

/// Where an operator has two spellings, the first is the kernel's.
const SPELLINGS: [(&str, Operator); 9] = [
    ("==", Operator::Equal),
    ("=", Operator::Equal),
    ("!=", Operator::NotEqual),
    ("<", Operator::Less),
    ("<=", Operator::AtMost),
    (">", Operator::Greater),
    (">=", Operator::AtLeast),
    ("&", Operator::SharesBits),
    ("~", Operator::Matches),
];

impl Operator {
    pub fn spelled(text: &str) -> Option<Self> {
        SPELLINGS.iter().find(|it| it.0 == text).map(|it| it.1)
    }

    fn holds(self, value: &Value, constant: &Value) -> bool {
        match (self, value, constant) {
            (Self::Equal, ..) => value == constant,
            (Self::NotEqual, ..) => value != constant,
            (Self::Matches, Value::Text(text), Value::Text(pattern)) => WildMatch::new(pattern).matches(text),
            (Self::Less, Value::Number(a), Value::Number(b)) => a < b,
            (Self::AtMost, Value::Number(a), Value::Number(b)) => a <= b,
            (Self::Greater, Value::Number(a), Value::Number(b)) => a > b,
            (Self::AtLeast, Value::Number(a), Value::Number(b)) => a >= b,
            (Self::SharesBits, Value::Number(a), Value::Number(b)) => a & b != 0,
            _ => false,
        }
    }
}

/// What must hold of an event. Unless it is one of the two constants, it displays in the kernel's filter language.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition(Node);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Node {
    Constant(bool),
    Any(Vec<Condition>),
    All(Vec<Condition>),
    Not(Box<Condition>),
    Compare { field: String, operator: Operator, constant: Value },
}

impl Condition {
    /// Holds of every event.
    pub const ALWAYS: Self = Self(Node::Constant(true));
    /// Holds of none.
    pub const NEVER: Self = Self(Node::Constant(false));

    pub(crate) fn compare(field: &str, operator: Operator, constant: Value) -> Self {
        Self(Node::Compare { field: field.to_owned(), operator, constant })
    }

    /// Holds if one of these does.
    pub fn any(parts: impl IntoIterator<Item = Self>) -> Self {
        Self::join(parts, Self::NEVER, Node::Any)
    }

    /// Holds if all of these do.
    pub fn all(parts: impl IntoIterator<Item = Self>) -> Self {
        Self::join(parts, Self::ALWAYS, Node::All)
    }

    /// The kernel's language has no constants, so they are folded away.
    /// `neutral` is the constant that makes no difference to the result, and its opposite decides it.
    fn join(parts: impl IntoIterator<Item = Self>, neutral: Self, node: fn(Vec<Self>) -> Node) -> Self {
        let mut parts: Vec<_> = parts.into_iter().filter(|part| *part != neutral).collect();
        let deciding = !neutral.clone();
        if parts.contains(&deciding) {
            deciding
        } else if parts.len() > 1 {
            Self(node(parts))
        } else {
            parts.pop().unwrap_or(neutral)
        }
    }

    /// Gives a field another name in every comparison.
    pub(crate) fn rename(&mut self, old: &str, new: &str) {
        match &mut self.0 {
            Node::Any(parts) | Node::All(parts) => parts.iter_mut().for_each(|part| part.rename(old, new)),
            Node::Not(part) => part.rename(old, new),
            Node::Compare { field, .. } if field == old => new.clone_into(field),
            Node::Compare { .. } | Node::Constant(_) => {}
        }
    }

    /// Whether it holds of the event whose fields have these values. A comparison with a field that has none is false.
    pub fn holds(&self, value_of: &impl Fn(&str) -> Option<Value>) -> bool {
        match &self.0 {
            Node::Constant(holds) => *holds,
            Node::Any(parts) => parts.iter().any(|part| part.holds(value_of)),
            Node::All(parts) => parts.iter().all(|part| part.holds(value_of)),
            Node::Not(part) => !part.holds(value_of),
            Node::Compare { field, operator, constant } => {
                value_of(field).is_some_and(|value| operator.holds(&value, constant))
            }
        }
    }
}

impl std::ops::Not for Condition {
    type Output = Self;

    fn not(self) -> Self {
        match self.0 {
            Node::Constant(holds) => Self(Node::Constant(!holds)),
            Node::Not(part) => *part,
            _ => Self(Node::Not(Box::new(self))),
        }
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let joined = |parts: &[Self], glue| parts.iter().map(Self::to_string).collect::<Vec<_>>().join(glue);
        match &self.0 {
            Node::Constant(holds) => write!(f, "{holds}"),
            Node::Any(parts) => write!(f, "({})", joined(parts, " || ")),
            Node::All(parts) => write!(f, "({})", joined(parts, " && ")),
            Node::Not(part) => write!(f, "!({part})"),
            Node::Compare { field, operator, constant } => {
                write!(
                    f,
                    "{field} {} ",
                    SPELLINGS.iter().find(|it| it.1 == *operator).map_or("", |it| it.0)
                )?;
                match constant {
                    Value::Number(number) => write!(f, "{number}"),
                    Value::Text(text) if text.contains('"') => write!(f, "'{text}'"),
                    Value::Text(text) => write!(f, "\"{text}\""),
                    Value::Array(items) => write!(f, "{items:?}"),
                }
            }
        }
    }
}
