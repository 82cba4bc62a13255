package translate

import (
	"fmt"
	"slices"
	"strings"
)

// Template is the parsed value of a csi-outrigger.io/param.* or mutable.* key.
type Template []piece

// piece is literal text, or a token.
type piece struct {
	text       string // the literal, or the token's default
	token      Token
	hasDefault bool
}

// Token is a value that a template reads: a field, and for labels and annotations a key.
type Token struct {
	Field, Key string
}

// The fields that take a key.
const (
	FieldClaimLabels          = "pvc.labels"
	FieldClaimAnnotations     = "pvc.annotations"
	FieldNamespaceLabels      = "namespace.labels"
	FieldNamespaceAnnotations = "namespace.annotations"
)

func plainFields() []string { return []string{"pvc.name", "pvc.namespace", "pv.name", "class.name"} }

func keyedFields() []string {
	return []string{FieldClaimLabels, FieldClaimAnnotations, FieldNamespaceLabels, FieldNamespaceAnnotations}
}

func (t Token) String() string {
	if t.Key == "" {
		return "${" + t.Field + "}"
	}
	return "${" + t.Field + "['" + t.Key + "']}"
}

// ReadsNamespace reports whether the value is a label or an annotation of the claim's namespace.
func (t Token) ReadsNamespace() bool {
	return t.Field == FieldNamespaceLabels || t.Field == FieldNamespaceAnnotations
}

// MissingError is a token that has no value and no default.
type MissingError struct {
	Token Token
}

func (e *MissingError) Error() string { return e.Token.String() + " has no value" }

// Advice says what to do.
func (e *MissingError) Advice() string {
	return e.Remedy() + "; the claim is retried as soon as it is there"
}

// Remedy says how to give the token a value.
func (e *MissingError) Remedy() string {
	object, kind, _ := strings.Cut(e.Token.Field, ".")
	if object == "pvc" {
		object = "claim"
	}
	return fmt.Sprintf("Set the %s %q on the %s", strings.TrimSuffix(kind, "s"), e.Token.Key, object)
}

// ParseTemplate parses text with ${token} and ${token:-default} in it. "$${" is a
// literal "${"; any other "$" is itself. A default ends at the first "}".
func ParseTemplate(text string) (Template, error) {
	var t Template
	for rest := text; rest != ""; {
		at := strings.Index(rest, "${")
		if at < 0 {
			return append(t, piece{text: rest}), nil
		}
		if at > 0 && rest[at-1] == '$' {
			t, rest = append(t, piece{text: rest[:at] + "{"}), rest[at+2:]
			continue
		}
		body, after, closed := strings.Cut(rest[at+2:], "}")
		p, err := parseToken(body)
		if !closed {
			err = fmt.Errorf(`"${" has no closing "}"`)
		}
		if err != nil {
			return nil, fmt.Errorf("at position %d: %w", len([]rune(text[:len(text)-len(rest)+at]))+1, err)
		}
		t, rest = append(t, piece{text: rest[:at]}, p), after
	}
	return t, nil
}

func parseToken(body string) (piece, error) {
	var p piece
	var name string
	name, p.text, p.hasDefault = strings.Cut(body, ":-")
	if strings.Contains(p.text, "${") {
		return p, fmt.Errorf("a default cannot hold another token")
	}
	field, index, keyed := strings.Cut(name, "[")
	p.token.Field = field
	if slices.Contains(plainFields(), field) && !keyed {
		return p, nil
	}
	if !slices.Contains(keyedFields(), field) {
		return p, fmt.Errorf("unknown token %.60q; did you mean %s?", name, nearest(field, append(plainFields(), keyedFields()...)))
	}
	key, opened := strings.CutPrefix(index, "'")
	key, closed := strings.CutSuffix(key, "']")
	if !opened || !closed || key == "" || strings.ContainsAny(key, "'[] ") {
		return p, fmt.Errorf("write ${%s['key']}, with single quotes", field)
	}
	p.token.Key = key
	return p, nil
}

// Tokens lists what the template reads.
func (t Template) Tokens() []Token {
	var tokens []Token
	for _, p := range t {
		if p.token.Field != "" {
			tokens = append(tokens, p.token)
		}
	}
	return tokens
}

// Render fills the template in. Values stay text: nothing in them is expanded. As in
// a shell, a default also stands in for an empty value.
func (t Template) Render(lookup func(Token) (string, bool)) (string, error) {
	var out strings.Builder
	for _, p := range t {
		text := p.text
		if p.token.Field != "" {
			value, found := lookup(p.token)
			if !found && !p.hasDefault {
				return "", &MissingError{p.token}
			}
			if value != "" {
				text = value
			}
		}
		if out.Len()+len(text) > maxMapSize {
			return "", fmt.Errorf("the result is longer than %d bytes, CSI's limit for all parameters together", maxMapSize)
		}
		out.WriteString(text)
	}
	return out.String(), nil
}
