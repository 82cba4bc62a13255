package main

import (
	"strings"
	"testing"
)

func TestAValueThatCannotBeDocumentedIsNamed(t *testing.T) {
	for source, want := range map[string]string{
		"a:\n  b: 1\n":                  "a.b has no comment",
		"a: {}\n":                       "a has no comment",
		"# Text.\na: null\n":            "the default of a does not show its type",
		"# Text.\n# @schema {x\na: 1\n": "the @schema of a",
		"- a\n":                         "want one YAML mapping",
	} {
		if _, err := parse([]byte(source)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("parse(%q) = %v, want an error with %q", source, err, want)
		}
	}
}

func TestACommentBecomesOneRow(t *testing.T) {
	entries, err := parse([]byte("a:\n  # One | two\n  # lines.\n  # @schema {enum: [x, z]}\n  b: x\n"))
	if err != nil {
		t.Fatal(err)
	}
	want := "| `a.b` | `\"x\"` | One \\| two lines. One of `x`, `z`. |\n"
	if got := string(renderDoc(entries)); !strings.HasSuffix(got, want) {
		t.Errorf("got\n%s\nwant it to end in\n%s", got, want)
	}
}
