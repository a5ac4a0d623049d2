//! Maps between the numbers of frames or messages and their row indices in a filtered list.

use std::ops::Range;

use roaring::RoaringTreemap;

/// The numbers of the frames or messages that match a filter.
#[derive(Default)]
pub struct MatchSet {
    numbers: RoaringTreemap,
    /// The filter has been evaluated on all numbers below this one.
    pub evaluated_end: u64,
}

impl MatchSet {
    pub fn set_match(&mut self, number: u64, is_match: bool) {
        if is_match {
            self.numbers.insert(number);
        } else {
            self.numbers.remove(number);
        }
    }

    /// Removes the numbers below `start`, which the history has evicted.
    pub fn remove_before(&mut self, start: u64) {
        self.numbers.remove_range(..start);
        self.evaluated_end = self.evaluated_end.max(start);
    }
}

/// The rows of a list: all numbers of a range, or only those that match a filter.
pub struct RowSet<'a> {
    pub number_range: Range<u64>,
    /// The matches, or `None` if no filter applies to the list.
    pub matches: Option<&'a MatchSet>,
}

impl RowSet<'_> {
    pub fn get_row_count(&self) -> usize {
        let total_count = self.number_range.end - self.number_range.start;
        self.matches.map_or(total_count, |matches| matches.numbers.len()) as usize
    }

    /// Returns the index of the row of `number`, or of the next row if `number` has none.
    pub fn find_row_index(&self, number: u64) -> usize {
        match self.matches {
            Some(matches) => matches.numbers.range_cardinality(..number) as usize,
            None => number.saturating_sub(self.number_range.start) as usize,
        }
    }

    /// Returns the numbers of the rows at `row_indices`, omitting indices past the last row.
    pub fn get_numbers(&self, row_indices: Range<usize>) -> Vec<u64> {
        let Some(first_number) = self.get_number(row_indices.start) else { return Vec::new() };
        match self.matches {
            Some(matches) => {
                let mut numbers = matches.numbers.iter();
                numbers.advance_to(first_number);
                numbers.take(row_indices.len()).collect()
            }
            None => (first_number..self.number_range.end).take(row_indices.len()).collect(),
        }
    }

    pub fn get_number(&self, row_index: usize) -> Option<u64> {
        match self.matches {
            Some(matches) => matches.numbers.select(row_index as u64),
            None => self.number_range.clone().nth(row_index),
        }
    }

    pub fn contains(&self, number: u64) -> bool {
        self.matches.map_or(self.number_range.contains(&number), |matches| matches.numbers.contains(number))
    }

    /// Returns the percentage of the numbers that the filter has been evaluated on, or `None` if no search is running.
    pub fn get_search_percent(&self) -> Option<u64> {
        let Range { start, end } = self.number_range;
        let evaluated_end = self.matches?.evaluated_end.max(start);
        (evaluated_end < end).then(|| (evaluated_end - start) * 100 / (end - start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filtered_rows_equal_a_filtered_vector() {
        let is_match = |number: &u64| number.is_multiple_of(7) && !(300..700).contains(number);
        let mut matches = MatchSet::default();
        for number in 0..1000 {
            matches.set_match(number, true);
            matches.set_match(number, is_match(&number));
        }
        for start in [0, 5, 130, 650, 1000] {
            matches.remove_before(start);
            let rows = RowSet { number_range: start..1000, matches: Some(&matches) };
            let expected: Vec<_> = (start..1000).filter(is_match).collect();
            assert_eq!(rows.get_row_count(), expected.len());
            assert_eq!(rows.get_numbers(0..1000), expected);
            for (row_index, &number) in expected.iter().enumerate() {
                assert_eq!(rows.get_number(row_index), Some(number));
                assert_eq!(rows.get_numbers(row_index..1000), expected[row_index..]);
                assert_eq!(rows.find_row_index(number), row_index);
            }
        }
    }
}
