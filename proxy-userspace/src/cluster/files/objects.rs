//! The objects of a document, one at a time, so that a long list is never held as a tree.

use std::{collections::BTreeMap, fmt};

use serde::{
    Deserialize, Deserializer as _,
    de::{IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_json::value::RawValue;

/// What says whether an object is read at all. A field that is no string is empty.
#[derive(Default)]
pub struct Head<'a> {
    pub kind: String,
    pub api_version: String,
    pub items: Option<&'a str>,
}

impl<'a> Head<'a> {
    pub fn of(json: &'a str) -> Self {
        let fields = serde_json::Deserializer::from_str(json).deserialize_map(HeadFields);
        let fields = fields.unwrap_or_default();
        let text = |field| fields.get(&field).and_then(|it| serde_json::from_str(it).ok());
        Self {
            kind: text(Field::Kind).unwrap_or_default(),
            api_version: text(Field::ApiVersion).unwrap_or_default(),
            items: fields.get(&Field::Items).copied(),
        }
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(field_identifier, rename_all = "camelCase")]
enum Field {
    Kind,
    ApiVersion,
    Items,
    #[serde(other)]
    Other,
}

/// Unlike a derived reader, it takes the later of two fields with one name, as Kubernetes does.
struct HeadFields;

impl<'de> Visitor<'de> for HeadFields {
    type Value = BTreeMap<Field, &'de str>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut fields = BTreeMap::new();
        while let Some((field, value)) = map.next_entry::<_, &RawValue>()? {
            fields.insert(field, value.get());
        }
        Ok(fields)
    }
}

/// `list` is a valid JSON array.
pub fn try_for_each<E>(
    list: &str,
    each: impl FnMut(usize, &str) -> Result<(), E>,
) -> Result<(), E> {
    struct Items<F>(F);

    impl<'de, E, F: FnMut(usize, &str) -> Result<(), E>> Visitor<'de> for Items<F> {
        type Value = Result<(), E>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list")
        }

        fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self::Value, A::Error> {
            let (mut outcome, mut index) = (Ok(()), 0);
            while let (Ok(()), Some(item)) = (&outcome, items.next_element::<&RawValue>()?) {
                (outcome, index) = (self.0(index, item.get()), index + 1);
            }
            while items.next_element::<IgnoredAny>()?.is_some() {}
            Ok(outcome)
        }
    }
    serde_json::Deserializer::from_str(list).deserialize_seq(Items(each)).unwrap_or(Ok(()))
}
