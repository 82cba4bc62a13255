package manifest

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// Replace puts value in place of the first of some items of a list, and removes the others.
// The items must be in the list's order.
func (f *File) Replace(list *yaml.Node, items []*yaml.Node, value *yaml.Node) error {
	if err := f.checkAnchors(items); err != nil {
		return err
	}
	var old strings.Builder
	for _, item := range items {
		old.WriteString(f.text[f.starts[item]:f.itemEnd(list, item)])
	}
	// The parser also hands a node the comments around it. Those stay in the text.
	Walk(value, func(n *yaml.Node) {
		if n.Tag == "!!null" {
			// Between braces, the encoder would print an empty value as a string.
			n.Value = "null"
		}
		for _, comment := range []*string{&n.HeadComment, &n.LineComment, &n.FootComment} {
			if first, _, _ := strings.Cut(*comment, "\n"); !strings.Contains(old.String(), first) {
				*comment = ""
			}
		}
	})
	text, err := f.render(value, list, items[0])
	if err != nil {
		return err
	}
	f.edits = append(f.edits, edit{f.starts[items[0]], f.itemEnd(list, items[0]), text})
	for _, item := range items[1:] {
		f.edits = append(f.edits, f.removal(list, item))
	}
	f.ends[list] = f.end(list)
	list.Content[slices.Index(list.Content, items[0])] = value
	list.Content = slices.DeleteFunc(list.Content, func(n *yaml.Node) bool { return slices.Contains(items, n) })
	return nil
}

// checkAnchors refuses to remove an anchor that the rest of the file uses.
func (f *File) checkAnchors(items []*yaml.Node) error {
	var anchored []*yaml.Node
	for _, item := range items {
		Walk(item, func(n *yaml.Node) {
			if n.Alias != nil {
				f.removed[n] = true
			} else if n.Anchor != "" {
				anchored = append(anchored, n)
			}
		})
	}
	for _, n := range anchored {
		if i := slices.IndexFunc(f.aliases[n], func(use *yaml.Node) bool { return !f.removed[use] }); i >= 0 {
			return fmt.Errorf("it defines the anchor &%s, which line %d uses; move the anchor out of it, or expand the aliases first "+
				"(`kubectl kustomize` does)", n.Anchor, f.Line(f.aliases[n][i]))
		}
	}
	return nil
}

// itemEnd includes the comment on a block item's last line.
func (f *File) itemEnd(list, item *yaml.Node) int {
	if isFlow(list) {
		return f.end(item)
	}
	return f.lineEnd(f.end(item))
}

// removal takes out an item that is not the list's first, with the separator before it.
func (f *File) removal(list, item *yaml.Node) edit {
	if isFlow(list) {
		before := strings.TrimRight(f.text[:f.starts[item]], blanks)
		if line := before[f.lineStart(len(before)):]; strings.HasSuffix(line, ",") && !strings.HasPrefix(strings.TrimSpace(line), "#") {
			return edit{from: len(before) - 1, to: f.end(item)}
		}
		// A comment lies between the item and its comma: take the comma after it instead.
		end := f.end(item)
		if next := f.skip(end, blanks); f.has(next, ",") {
			end = next + 1
		}
		return edit{from: f.starts[item], to: end}
	}
	before := strings.TrimSuffix(strings.TrimSuffix(f.text[:f.lineStart(f.dash(item))], "\n"), "\r")
	return edit{from: len(before), to: f.itemEnd(list, item)}
}

// AppendItems adds values to a list whose last item is one of the file's own nodes.
func (f *File) AppendItems(list *yaml.Node, values []*yaml.Node) error {
	last := list.Content[len(list.Content)-1]
	start := f.starts[last]
	separator := "," + lf(f.text[len(strings.TrimRight(f.text[:start], blanks)):start])
	if !isFlow(list) {
		dash := f.indent(f.dash(last)) + "-"
		separator = "\n" + dash + strings.Repeat(" ", max(1, f.column(last)-len(dash)))
	}
	end := f.itemEnd(list, last)
	for _, value := range values {
		text, err := f.render(value, list, last)
		if err != nil {
			return err
		}
		f.edits = append(f.edits, edit{end, end, separator + text})
	}
	list.Content = append(list.Content, values...)
	return nil
}

// AppendDocs adds documents at the end of the file.
func (f *File) AppendDocs(values []*yaml.Node) error {
	var out strings.Builder
	if len(values) > 0 && f.lineStart(len(f.text)) != len(f.text) {
		out.WriteString("\n")
	}
	for _, value := range values {
		var text string
		var err error
		if f.isJSON {
			text, err = f.renderJSON(value, f.Docs[0])
		} else {
			text, err = renderYAML(value, "", false)
			text = "---\n" + text
		}
		if err != nil {
			return err
		}
		out.WriteString(text + "\n")
	}
	f.edits = append(f.edits, edit{len(f.text), len(f.text), out.String()})
	f.Docs = append(f.Docs, values...)
	return nil
}

// render prints a value in the layout of an item of a list.
func (f *File) render(value, list, like *yaml.Node) (string, error) {
	if isFlow(list) {
		return f.renderJSON(value, like)
	}
	// The parser places a block sequence at its first dash.
	compact := false
	for kv := range slices.Chunk(like.Content, 2) {
		if len(kv) == 2 && kv[1].Kind == yaml.SequenceNode && !isFlow(kv[1]) {
			compact = f.column(kv[1]) == f.column(kv[0])
			break
		}
	}
	return renderYAML(value, strings.Repeat(" ", f.column(like)), compact)
}

func renderYAML(value *yaml.Node, prefix string, compact bool) (string, error) {
	var out bytes.Buffer
	enc := yaml.NewEncoder(&out)
	enc.SetIndent(2)
	if compact {
		enc.CompactSeqIndent()
	}
	if err := enc.Encode(value); err != nil {
		return "", fmt.Errorf("printing YAML: %w", err)
	}
	lines := strings.Split(strings.TrimRight(out.String(), "\n"), "\n")
	for i := 1; i < len(lines); i++ {
		if lines[i] != "" {
			lines[i] = prefix + lines[i]
		}
	}
	return strings.Join(lines, "\n"), nil
}

func (f *File) renderJSON(value, like *yaml.Node) (string, error) {
	text := toJSON(value)
	if len(like.Content) == 0 || f.lineStart(f.starts[like]) == f.lineStart(f.starts[like.Content[0]]) {
		return text, nil
	}
	prefix := f.indent(f.starts[like])
	var out bytes.Buffer
	if err := json.Indent(&out, []byte(text), prefix, strings.TrimPrefix(f.indent(f.starts[like.Content[0]]), prefix)); err != nil {
		return "", fmt.Errorf("printing JSON: %w", err)
	}
	return out.String(), nil
}

func lf(text string) string { return strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(text) }

// Print returns a value as YAML.
func Print[T any](value T) ([]byte, error) {
	n := &yaml.Node{}
	if err := n.Encode(value); err != nil {
		return nil, fmt.Errorf("printing YAML: %w", err)
	}
	text, err := renderYAML(n, "", false)
	return []byte(text + "\n"), err
}

const blanks = " \t\r\n"

// skip returns the first offset from i whose byte is not in set.
func (f *File) skip(i int, set string) int {
	return len(f.text) - len(strings.TrimLeft(f.text[i:], set))
}

// find returns the first offset from i whose byte is in set, or the end of the text.
func (f *File) find(i int, set string) int {
	if n := strings.IndexAny(f.text[i:], set); n >= 0 {
		return i + n
	}
	return len(f.text)
}

// skipComments is skip, but passes over comments too.
func (f *File) skipComments(i int, set string) int {
	for i = f.skip(i, set); f.has(i, "#"); {
		i = f.skip(f.lineEnd(i), set)
	}
	return i
}

func (f *File) has(i int, prefix string) bool { return strings.HasPrefix(f.text[i:], prefix) }
func (f *File) lineStart(i int) int           { return f.lines[f.lineAt(i)-1] }
func (f *File) lineEnd(i int) int             { return f.find(i, "\r\n") }

// past steps over one byte, if there is one.
func (f *File) past(i int) int { return min(i+1, len(f.text)) }

// indent is the white space that starts the line of an offset.
func (f *File) indent(i int) string {
	start := f.lineStart(i)
	return f.text[start:f.skip(start, " \t")]
}

func (f *File) column(n *yaml.Node) int { return f.starts[n] - f.lineStart(f.starts[n]) }

func isFlow(n *yaml.Node) bool { return n.Style&yaml.FlowStyle != 0 }

// end is the offset after a node's last character. The parser gives only starts.
func (f *File) end(n *yaml.Node) int {
	if end, isEdited := f.ends[n]; isEdited {
		return end
	}
	i := f.starts[n]
	if n.Kind == yaml.AliasNode {
		return i + len("*") + len(n.Value)
	}
	if len(n.Content) > 0 {
		i = f.end(n.Content[len(n.Content)-1])
		if !isFlow(n) {
			return i
		}
		return f.past(f.skipComments(i, blanks+",:"))
	}
	empty := n.Kind == yaml.ScalarNode && n.Value == "" && n.Style&^yaml.TaggedStyle == 0
	for f.has(i, "&") || f.has(i, "!") {
		i = f.find(i, blanks)
		if empty {
			return i
		}
		i = f.skipComments(i, blanks)
	}
	switch {
	case isFlow(n):
		return f.past(f.skipComments(f.past(i), blanks))
	case n.Style&(yaml.DoubleQuotedStyle|yaml.SingleQuotedStyle) != 0:
		return f.quotedEnd(i)
	case n.Style&(yaml.LiteralStyle|yaml.FoldedStyle) != 0:
		i = f.lineEnd(i)
	}
	// Folding and indentation change only white space, so the value's words are the text's.
	for _, word := range strings.FieldsFunc(n.Value, func(r rune) bool { return strings.ContainsRune(blanks, r) }) {
		i = min(f.skip(i, blanks)+len(word), len(f.text))
	}
	return i
}

func (f *File) quotedEnd(start int) int {
	mark := f.text[start]
	for i := start + 1; i < len(f.text); i++ {
		switch {
		case mark == '"' && f.text[i] == '\\', mark == '\'' && f.has(i, "''"):
			i++
		case f.text[i] == mark:
			return i + 1
		}
	}
	return len(f.text)
}

// dash is the offset of the "-" that opens an item of a block sequence.
func (f *File) dash(item *yaml.Node) int {
	for i := f.starts[item]; i > 0; {
		start := f.lineStart(i)
		if first := f.skip(start, " "); first < i && f.has(first, "-") {
			return first
		}
		i = start - 1
	}
	return 0
}
