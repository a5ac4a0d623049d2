//! Decodes AMQP 1.0 values of any type into [`Value`].
//!
//! A value is validated once at every level, without allocating. Its lists, maps, arrays and described values are then
//! decoded on demand, through the `read_*` functions that their [`Items`] refer to.

use std::marker::PhantomData;

use super::composite_spec::{CompositeSpec, CompositeTable};
use super::encoding::{Encoded, is_bytes_code, is_zero_width_code, parse_constructor};
use super::format_code::*;
use super::section::Section;
use crate::base::Limit;
use crate::wire::error::DecodeError;
use crate::wire::value::{Field, Items, Value};

/// Decoding functions that take the names of descriptors and of composite fields from `Table`.
pub struct ValueDecoder<Table>(PhantomData<Table>);

impl<Table: CompositeTable> ValueDecoder<Table> {
    /// Decodes the outermost level of `encoded`.
    #[inline(always)]
    pub fn decode_value(encoded: Encoded<'_>) -> Result<Value<'_>, DecodeError> {
        match encoded.code {
            STR8 | STR32 | SYM8 | SYM32 => Ok(Value::Text(encoded.data)),
            _ => Self::decode_non_text(encoded),
        }
    }

    fn decode_non_text(encoded: Encoded<'_>) -> Result<Value<'_>, DecodeError> {
        match encoded.code {
            DESCRIBED => Self::decode_described(encoded),
            LIST0 | LIST8 | LIST32 => Ok(Value::List(Items::new(encoded.as_list()?, Self::read_element))),
            MAP8 | MAP32 => {
                let entries = Self::decode_map(encoded)?;
                // A map whose first key is not text is presented as a list of key-value pairs.
                let has_text_keys = entries.remaining.first().is_none_or(|&key_code| is_bytes_code(key_code));
                Ok(if has_text_keys { Value::Map(entries) } else { Value::List(entries) })
            }
            ARRAY8 | ARRAY32 => Self::decode_array(encoded).map(Value::List),
            _ => encoded.to_scalar(),
        }
    }

    /// Returns the entries of `map` (§1.6.23).
    #[inline(always)]
    pub fn decode_map(map: Encoded<'_>) -> Result<Items<'_>, DecodeError> {
        let (_, entries) = map.split_count()?;
        Ok(Items::new(entries, Self::read_entry))
    }

    /// Returns the elements of `array`, which share one constructor (§1.6.24).
    fn decode_array(array: Encoded<'_>) -> Result<Items<'_>, DecodeError> {
        let (count, content) = array.split_count()?;
        if count == 0 {
            return Ok(Items::EMPTY);
        }
        let (elements, type_code) = parse_constructor(content)?;
        if !is_zero_width_code(type_code) {
            return Ok(Items { type_code, ..Items::new(elements, Self::read_array_element) });
        }
        // Zero-width elements are limited to 255, since ten bytes could otherwise declare billions of them.
        let count = count.try_into().or(Err(DecodeError::TooDeep))?;
        Ok(Items { type_code, index: count, ..Items::new(content, Self::read_zero_width_element) })
    }

    /// Presents a described value as a map with one entry, whose key is the name of the descriptor. If the descriptor
    /// has no name, the map has the entries `descriptor` and `value` instead.
    fn decode_described(described: Encoded<'_>) -> Result<Value<'_>, DecodeError> {
        let (descriptor, _) = described.split_described()?;
        let has_name = Self::get_descriptor_name(descriptor).is_some();
        Ok(Value::Map(Items::new(described.data, if has_name { Self::read_named } else { Self::read_unnamed })))
    }

    /// Checks that every level of `encoded` decodes. `depth` is its nesting level, which starts at 1.
    #[inline(always)]
    pub fn validate_value(encoded: Encoded<'_>, depth: usize) -> Result<(), DecodeError> {
        match encoded.code {
            _ if depth > Limit::NestingDepth.get_value() => Err(DecodeError::TooDeep),
            code if is_bytes_code(code) => Ok(()),
            MAP8 | MAP32 => Self::validate_map(encoded, depth),
            _ => Self::validate_other(encoded, depth),
        }
    }

    fn validate_map(map: Encoded<'_>, depth: usize) -> Result<(), DecodeError> {
        let (_, mut entries) = map.split_count()?;
        while !entries.is_empty() {
            let key = Encoded::read_value(&mut entries)?;
            Self::validate_value(key, depth + 1)?;
            let value = Encoded::read_value(&mut entries)?;
            Self::validate_value(value, depth + 1)?;
        }
        Ok(())
    }

    /// Validates a described value, a list, an array or a fixed-width scalar.
    fn validate_other(encoded: Encoded<'_>, depth: usize) -> Result<(), DecodeError> {
        if encoded.code == DESCRIBED {
            let (descriptor, content) = encoded.split_described()?;
            Self::validate_value(descriptor, depth + 1)?;
            return Self::validate_value(content, depth + 1);
        }
        let Items { mut remaining, type_code, .. } = Self::decode_value(encoded)?.as_items();
        while !remaining.is_empty() {
            let element = match encoded.code {
                // Zero-width elements are all equal, and reading one would not advance `remaining`.
                ARRAY8 | ARRAY32 if is_zero_width_code(type_code) => {
                    return Self::decode_value(Encoded { code: type_code, data: &[] }).map(drop);
                }
                ARRAY8 | ARRAY32 => Encoded::read_primitive(type_code, &mut remaining)?,
                _ => Encoded::read_value(&mut remaining)?,
            };
            Self::validate_value(element, depth + 1)?;
        }
        Ok(())
    }

    /// Returns the numeric code of a descriptor that names a composite or a section, in either of its forms.
    #[inline(always)]
    pub fn get_descriptor_code(descriptor: Encoded<'_>) -> Option<u8> {
        descriptor.to_descriptor_code(Self::find_descriptor_code)
    }

    #[cold]
    fn find_descriptor_code(name: &[u8]) -> Option<u8> {
        Self::iter_descriptor_names().find_map(|(code, known_name)| (known_name.as_bytes() == name).then_some(code))
    }

    /// Returns the specification's name for a known descriptor, or the text of any other symbolic descriptor.
    fn get_descriptor_name(descriptor: Encoded<'_>) -> Option<&[u8]> {
        let code = Self::get_descriptor_code(descriptor);
        let entry = Self::iter_descriptor_names().find(|&(known_code, _)| Some(known_code) == code);
        entry.map(|(_, name)| name.as_bytes()).or(descriptor.as_bytes())
    }

    fn iter_descriptor_names() -> impl Iterator<Item = (u8, &'static str)> {
        let sections = Section::NAMES.iter().map(|&(section, name)| (section as u8, name));
        Table::get_composites().iter().map(|spec| (spec.code, spec.name)).chain(sections)
    }

    fn find_composite(code: u8) -> Option<&'static CompositeSpec> {
        Table::get_composites().iter().copied().find(|spec| spec.code == code)
    }

    /// Iterates over the non-null `fields` of the composite with the descriptor `code`.
    pub fn iter_composite_fields(code: u8, fields: &[u8]) -> Items<'_> {
        Items { type_code: code, ..Items::new(fields, Self::read_composite_field) }
    }

    /// Iterates over the consecutive described values in `bytes`, each named after its descriptor.
    pub fn iter_described_values(bytes: &[u8]) -> Items<'_> {
        Items::new(bytes, |items| Self::read_element(items)?.value.as_items().next())
    }

    /// Reads one value, and returns it both undecoded and as a field without a name.
    #[inline(always)]
    fn read_item<'a>(items: &mut Items<'a>) -> Option<(Encoded<'a>, Field<'a>)> {
        let start = items.remaining;
        let encoded = Encoded::read_value(&mut items.remaining).ok()?;
        let value = Self::decode_value(encoded).ok()?;
        Some((encoded, Field { name: &[], value, raw: items.get_consumed_bytes(start) }))
    }

    #[inline(always)]
    fn read_element<'a>(items: &mut Items<'a>) -> Option<Field<'a>> {
        Self::read_item(items).map(|(_, field)| field)
    }

    /// Reads a map entry. If its key is not text, the entry becomes an unnamed list of the key and the value.
    #[inline(always)]
    pub fn read_entry<'a>(items: &mut Items<'a>) -> Option<Field<'a>> {
        let start = items.remaining;
        let key = Encoded::read_value(&mut items.remaining).ok()?;
        let value = Self::read_element(items)?;
        let entry = items.get_consumed_bytes(start);
        Some(match key.as_bytes() {
            Some(name) => Field { name, ..value },
            None => Field { name: &[], value: Value::List(Items::new(entry, Self::read_element)), raw: entry },
        })
    }

    fn read_array_element<'a>(items: &mut Items<'a>) -> Option<Field<'a>> {
        let start = items.remaining;
        let element = Encoded::read_primitive(items.type_code, &mut items.remaining).ok()?;
        Some(Field { name: &[], value: Self::decode_value(element).ok()?, raw: items.get_consumed_bytes(start) })
    }

    /// Counts `items.index` down. `items.remaining` stays at the array's constructor, so that it is not empty.
    fn read_zero_width_element<'a>(items: &mut Items<'a>) -> Option<Field<'a>> {
        items.index = items.index.checked_sub(1)?;
        let value = Self::decode_value(Encoded { code: items.type_code, data: &[] }).ok()?;
        Some(Field { name: &[], value, raw: &items.remaining[..0] })
    }

    /// Reads a descriptor and its value as one entry. The value of a known composite becomes a map of its fields.
    fn read_named<'a>(items: &mut Items<'a>) -> Option<Field<'a>> {
        let descriptor = Encoded::read_value(&mut items.remaining).ok()?;
        let (content, field) = Self::read_item(items)?;
        let composite = Self::get_descriptor_code(descriptor).and_then(Self::find_composite);
        let value = match (composite, content.as_list()) {
            (Some(spec), Ok(fields)) => Value::Map(Self::iter_composite_fields(spec.code, fields)),
            _ => field.value,
        };
        Some(Field { name: Self::get_descriptor_name(descriptor)?, value, raw: field.raw })
    }

    /// Reads the entry `descriptor` on the first call, and the entry `value` on the second.
    fn read_unnamed<'a>(items: &mut Items<'a>) -> Option<Field<'a>> {
        let name = if items.index == 0 { "descriptor" } else { "value" };
        items.index = 1;
        Some(Field { name: name.as_bytes(), ..Self::read_element(items)? })
    }

    /// Reads the next non-null field of the composite whose descriptor is `items.type_code`.
    fn read_composite_field<'a>(items: &mut Items<'a>) -> Option<Field<'a>> {
        let field_specs = Self::find_composite(items.type_code)?.fields;
        loop {
            let spec = field_specs.get(usize::from(items.index))?;
            items.index += 1;
            let (encoded, field) = Self::read_item(items)?;
            if encoded.code == NULL {
                continue;
            }
            // A descriptor that repeats the field name is omitted, to avoid `error: {error: {...}}`.
            let is_described = encoded.split_described().is_ok();
            let inner_value = if is_described { field.value.as_items().get(spec.name) } else { None };
            let value = (spec.to_display_value)(inner_value.unwrap_or(field.value));
            return Some(Field { name: spec.name.as_bytes(), value, raw: field.raw });
        }
    }
}
