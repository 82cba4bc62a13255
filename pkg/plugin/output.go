package plugin

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"github.com/spf13/cobra"
	"sigs.k8s.io/yaml"
)

// format is the value of -o.
type format string

func (f *format) addTo(cmd *cobra.Command) {
	cmd.Flags().FuncP("output", "o", "Output for scripts: json or yaml", func(value string) error {
		if value != "json" && value != "yaml" {
			return errors.New("use json or yaml")
		}
		*f = format(value)
		return nil
	})
	// This fails only for a flag that does not exist.
	_ = cmd.RegisterFlagCompletionFunc("output", cobra.FixedCompletions([]string{"json", "yaml"}, cobra.ShellCompDirectiveNoFileComp))
}

// show prints a value for scripts, or has forPeople print it.
func show[T any](out io.Writer, f format, value T, forPeople func(*page, T)) error {
	switch f {
	case "json":
		enc := json.NewEncoder(out)
		enc.SetIndent("", "  ")
		return enc.Encode(value)
	case "yaml":
		data, err := yaml.Marshal(value)
		if err == nil {
			_, err = out.Write(data)
		}
		return err
	}
	p := &page{tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)}
	forPeople(p, value)
	return p.table.Flush()
}

// page is text for people. Rows that follow each other line up.
type page struct{ table *tabwriter.Writer }

func (p *page) row(cells ...string) {
	for i := range cells {
		cells[i] = printable(cells[i])
	}
	fmt.Fprintln(p.table, strings.Join(cells, "\t"))
}

// paragraph wraps text beside a label. A command at its end stays on one line, to be copied.
func (p *page) paragraph(label, text string) {
	const width = 100
	text, command, hasCommand := strings.Cut(text, ": kubectl ")
	words := strings.Fields(text)
	if hasCommand && len(words) > 0 {
		words[len(words)-1] += ":"
		words = append(words, "kubectl "+command)
	}
	line := label
	for i, word := range words {
		if i > 0 && len(line)+1+len(word) > width {
			p.row(line)
			line = strings.Repeat(" ", len(label))
		}
		line += " " + word
	}
	p.row(line)
}

func (p *page) finding(why, fix string) {
	p.row()
	p.paragraph("Why:", why)
	label := "Do: "
	for step := range strings.Lines(fix) {
		p.paragraph(label, strings.TrimSpace(step))
		label = "    "
	}
}

func (p *page) unread(kinds []string) {
	if len(kinds) > 0 {
		p.row()
		p.paragraph("Not read:", strings.Join(kinds, ", ")+". A cause there would be missed.")
	}
}

// printable keeps a driver's or a tenant's text from steering the terminal.
func printable(text string) string {
	var out strings.Builder
	for _, r := range text {
		if unicode.IsControl(r) || unicode.Is(unicode.Bidi_Control, r) {
			out.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		} else {
			out.WriteRune(r)
		}
	}
	return out.String()
}

// confirm asks a question on standard error, and returns nil for a yes.
func confirm(cmd *cobra.Command, question string) error {
	fmt.Fprint(cmd.ErrOrStderr(), question+" [y/N] ")
	answers := make(chan string, 1)
	go func() {
		answer, _ := bufio.NewReader(cmd.InOrStdin()).ReadString('\n') // no answer is a no
		answers <- strings.ToLower(strings.TrimSpace(answer))
	}()
	select {
	case answer := <-answers:
		if answer == "y" || answer == "yes" {
			return nil
		}
	case <-cmd.Context().Done():
	}
	fmt.Fprintln(cmd.ErrOrStderr())
	return errors.New("nothing was changed; answer y, or pass --yes")
}

// tell writes a line for a person on standard error, which leaves standard output to the result.
func tell(cmd *cobra.Command, line string) { fmt.Fprintln(cmd.ErrOrStderr(), printable(line)) }

// maxRows bounds each list for people. Scripts get everything.
const maxRows = 20

func table[T any](p *page, items []T, header []string, cells func(T) []string) {
	if len(items) == 0 {
		return
	}
	indented := func(row []string) {
		row[0] = "  " + row[0]
		p.row(row...)
	}
	p.row()
	indented(header)
	for _, item := range items[:min(len(items), maxRows)] {
		indented(cells(item))
	}
	if len(items) > maxRows {
		p.row(fmt.Sprintf("  and %d more; -o yaml lists them all", len(items)-maxRows))
	}
}

func timestamp(t time.Time) string {
	if t.IsZero() {
		return "unknown"
	}
	return t.UTC().Format(time.RFC3339)
}
