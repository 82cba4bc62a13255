// Package manifest reads YAML and JSON manifests and edits them in place. An
// edit splices text at the positions of nodes, so every other byte survives.
package manifest

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"sort"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// MaxSize is the largest file that Parse accepts, in bytes.
const MaxSize = 32 << 20

// File is a parsed manifest with its pending edits.
type File struct {
	// Docs holds the root of each document that is not empty.
	Docs []*yaml.Node

	text    string
	newline string
	isJSON  bool
	// starts has the offset of each node, and lines that of each line.
	starts map[*yaml.Node]int
	lines  []int
	// ends has the end of each list that was edited, since its new items are not in the text.
	ends map[*yaml.Node]int
	// aliases has the uses of each anchored node, and removed those that an edit has taken out.
	aliases map[*yaml.Node][]*yaml.Node
	removed map[*yaml.Node]bool
	edits   []edit
}

type edit struct {
	from, to int
	text     string
}

// Parse reads a stream of YAML documents or of JSON values, in UTF-8 or UTF-16.
func Parse(data []byte) (*File, error) {
	if len(data) > MaxSize {
		return nil, fmt.Errorf("the input is larger than %d MiB; split it", MaxSize>>20)
	}
	text, _, err := transform.String(unicode.BOMOverride(encoding.UTF8Validator), string(data))
	if err != nil {
		return nil, fmt.Errorf("line %d is not UTF-8; save the file as UTF-8", 1+strings.Count(text, "\n"))
	}
	return parse(text)
}

var lineBreak = regexp.MustCompile(`\r\n?|\n`)

func parse(text string) (_ *File, err error) {
	f := &File{
		text: text, newline: cmp.Or(lineBreak.FindString(text), "\n"), isJSON: isJSONStream(text), lines: lineStarts(text),
		starts: map[*yaml.Node]int{}, aliases: map[*yaml.Node][]*yaml.Node{}, removed: map[*yaml.Node]bool{},
		ends: map[*yaml.Node]int{},
	}
	if f.isJSON {
		err = f.parseJSON()
	} else {
		err = f.parseYAML()
	}
	if err != nil {
		return nil, err
	}
	budget := 1000 + 10*len(text)
	for _, doc := range f.Docs {
		if !finite(doc, &budget, 0) {
			return nil, fmt.Errorf("line %d: the document's aliases are circular or expand too far", f.Line(doc))
		}
	}
	return f, nil
}

func (f *File) parseYAML() error {
	// Lines and columns are the same in this copy. The parser misplaces comments
	// in CRLF text, and kubectl too ends the last line.
	plain := lf(f.text)
	if !strings.HasSuffix(plain, "\n") {
		plain += "\n"
	}
	at := &cursor{text: f.text, line: 1, column: 1}
	for dec := yaml.NewDecoder(strings.NewReader(plain)); ; {
		var doc yaml.Node
		if err := dec.Decode(&doc); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("the input is neither YAML nor JSON: %w%s", err, likelyCause(plain))
		}
		if root := doc.Content[0]; root.Tag != "!!null" {
			Walk(root, func(n *yaml.Node) {
				f.starts[n] = at.seek(n.Line, n.Column)
				if n.Alias != nil {
					f.aliases[n.Alias] = append(f.aliases[n.Alias], n)
				}
			})
			f.Docs = append(f.Docs, root)
		}
	}
}

// likelyCause names a common slip, since the parser's errors seldom do.
func likelyCause(text string) string {
	for i, line := range strings.Split(text, "\n") {
		switch content := strings.TrimLeft(line, " "); {
		case strings.HasPrefix(line, "```"):
			return fmt.Sprintf("; line %d is a Markdown fence: remove it", i+1)
		case strings.HasPrefix(content, "{{"), strings.Contains(line, ": {{"):
			return fmt.Sprintf("; line %d looks like a Helm template: pipe `helm template` into this command", i+1)
		case strings.HasPrefix(content, "\t"):
			return fmt.Sprintf("; line %d is indented with a tab: use spaces", i+1)
		case strings.HasPrefix(content, "\u00a0"), strings.Contains(line, ":\u00a0"):
			return fmt.Sprintf("; line %d has a no-break space: use a plain one", i+1)
		}
	}
	return ""
}

// finite reports whether a node stays within a budget of nodes once its aliases are followed.
func finite(n *yaml.Node, budget *int, depth int) bool {
	if *budget--; *budget < 0 || depth > maxDepth {
		return false
	}
	if n.Alias != nil {
		return finite(n.Alias, budget, depth+1)
	}
	return !slices.ContainsFunc(n.Content, func(c *yaml.Node) bool { return !finite(c, budget, depth+1) })
}

const maxDepth = 1000

// cursor turns the parser's lines and columns into offsets. Nodes come in the
// order of the text, so even a file on one line is read once.
type cursor struct {
	text                 string
	line, column, offset int
}

func (c *cursor) seek(line, column int) int {
	for c.offset < len(c.text) && (c.line < line || c.line == line && c.column < column) {
		r, size := utf8.DecodeRuneInString(c.text[c.offset:])
		if strings.HasPrefix(c.text[c.offset:], "\r\n") {
			size = 2
		}
		c.offset += size
		c.column++
		if strings.ContainsRune("\r\n\u0085\u2028\u2029", r) {
			c.line, c.column = c.line+1, 1
		}
	}
	return c.offset
}

func lineStarts(text string) []int {
	starts := []int{0}
	for i := range len(text) {
		if text[i] == '\n' || text[i] == '\r' && !strings.HasPrefix(text[i:], "\r\n") {
			starts = append(starts, i+1)
		}
	}
	return starts
}

func (f *File) lineAt(offset int) int { return sort.SearchInts(f.lines, offset+1) }

// Line is the line on which one of the file's nodes starts.
func (f *File) Line(n *yaml.Node) int { return f.lineAt(f.starts[n]) }

// Bytes returns the file with its edits, in UTF-8. It reads the
// result back, and fails rather than return text that means something else.
func (f *File) Bytes() ([]byte, error) {
	slices.SortStableFunc(f.edits, func(a, b edit) int { return a.from - b.from })
	var out bytes.Buffer
	done := 0
	for _, e := range f.edits {
		// Removals of neighbours may both claim the separator between them.
		out.WriteString(f.text[done:max(done, e.from)])
		out.WriteString(strings.ReplaceAll(e.text, "\n", f.newline))
		done = max(done, e.to)
	}
	out.WriteString(f.text[done:])
	if again, err := parse(out.String()); err != nil || !slices.EqualFunc(f.Docs, again.Docs, Equal) {
		return nil, errors.New("the file's layout cannot be edited safely; reformat it first, for example with `kubectl kustomize`")
	}
	return out.Bytes(), nil
}

func isJSONStream(text string) bool {
	if t := strings.TrimSpace(text); !strings.HasPrefix(t, "{") && !strings.HasPrefix(t, "[") {
		return false
	}
	for dec := json.NewDecoder(strings.NewReader(text)); ; {
		if err := dec.Decode(new(json.RawMessage)); err != nil {
			return errors.Is(err, io.EOF)
		}
	}
}

// parseJSON exists because the YAML parser refuses some JSON: surrogate pairs,
// and several values in a row, as jq prints them.
func (f *File) parseJSON() error {
	dec := json.NewDecoder(strings.NewReader(f.text))
	dec.UseNumber()
	for dec.More() {
		doc, err := f.jsonValue(dec)
		if err != nil {
			return fmt.Errorf("reading JSON: %w", err)
		}
		f.Docs = append(f.Docs, doc)
	}
	return nil
}

func (f *File) jsonValue(dec *json.Decoder) (*yaml.Node, error) {
	start := f.skip(int(dec.InputOffset()), " \t\r\n,:")
	token, err := dec.Token()
	if err != nil {
		return nil, err
	}
	n := &yaml.Node{Kind: yaml.ScalarNode, Value: f.text[start:dec.InputOffset()]}
	f.starts[n] = start
	switch t := token.(type) {
	case string:
		n.Tag, n.Value, n.Style = "!!str", t, yaml.DoubleQuotedStyle
	case json.Delim:
		n.Kind, n.Value, n.Style = yaml.SequenceNode, "", yaml.FlowStyle
		if t == '{' {
			n.Kind = yaml.MappingNode
		}
		for dec.More() {
			child, err := f.jsonValue(dec)
			if err != nil {
				return nil, err
			}
			n.Content = append(n.Content, child)
		}
		_, err = dec.Token()
	}
	return n, err
}

// toJSON prints a node without aliases on one line, with its keys in order.
func toJSON(n *yaml.Node) string {
	parts := make([]string, len(n.Content))
	for i, child := range n.Content {
		parts[i] = toJSON(child)
	}
	switch n.Kind {
	case yaml.SequenceNode:
		return "[" + strings.Join(parts, ",") + "]"
	case yaml.MappingNode:
		var pairs []string
		for i := 0; i < len(parts); i += 2 {
			pairs = append(pairs, quote(n.Content[i].Value)+":"+parts[i+1])
		}
		return "{" + strings.Join(pairs, ",") + "}"
	}
	switch n.ShortTag() {
	case "!!null":
		return "null"
	case "!!bool", "!!int", "!!float":
		if value := strings.ToLower(n.Value); json.Valid([]byte(value)) {
			return value
		}
	}
	return quote(n.Value)
}

func quote(s string) string {
	var out bytes.Buffer
	enc := json.NewEncoder(&out)
	enc.SetEscapeHTML(false)
	_ = enc.Encode(s) // A string always encodes, and a buffer takes every write.
	return strings.TrimSpace(out.String())
}

// Decode fills a Kubernetes type from a node.
func Decode[T any](n *yaml.Node) (T, error) {
	var out T
	if n == nil {
		return out, nil
	}
	err := json.Unmarshal([]byte(toJSON(Copy(n))), &out)
	return out, err
}
