// Package markdown reads a page of the docs as GitHub shows it.
package markdown

import (
	"fmt"
	"os"
	"regexp"
	"strings"

	"github.com/yuin/goldmark"
	"github.com/yuin/goldmark/ast"
	"github.com/yuin/goldmark/extension"
	"github.com/yuin/goldmark/text"
)

// Page is what the tests check of one file.
type Page struct {
	// Generated says that the page has a comment to that effect.
	Generated bool
	// Anchors are those of its headings, and Links the targets of its links and images.
	Anchors, Links []string
	Blocks         []Block
	// Prose is all of its text outside the blocks.
	Prose string
}

// Block is a fenced block of code.
type Block struct {
	// Anchor is that of the heading above it.
	Anchor, Language, Text string
}

// Read parses a file.
func Read(path string) (Page, error) {
	source, err := os.ReadFile(path)
	if err != nil {
		return Page{}, err
	}
	root := goldmark.New(goldmark.WithExtensions(extension.GFM)).Parser().Parse(text.NewReader(source))
	page := Page{Prose: textOf(root, source)}
	seen, anchor := map[string]int{}, ""
	err = ast.Walk(root, func(node ast.Node, entering bool) (ast.WalkStatus, error) {
		if !entering {
			return ast.WalkContinue, nil
		}
		switch node := node.(type) {
		case *ast.Heading:
			anchor = anchorOf(textOf(node, source), seen)
			page.Anchors = append(page.Anchors, anchor)
		case *ast.Link:
			page.Links = append(page.Links, string(node.Destination))
		case *ast.Image:
			page.Links = append(page.Links, string(node.Destination))
		case *ast.FencedCodeBlock:
			page.Blocks = append(page.Blocks, Block{anchor, string(node.Language(source)), string(node.Lines().Value(source))})
		case *ast.HTMLBlock:
			page.Generated = page.Generated || strings.HasPrefix(string(node.Lines().Value(source)), "<!-- Generated")
		}
		return ast.WalkContinue, nil
	})
	return page, err
}

func textOf(root ast.Node, source []byte) string {
	var all strings.Builder
	_ = ast.Walk(root, func(node ast.Node, entering bool) (ast.WalkStatus, error) { // the function never fails
		piece, isText := node.(*ast.Text)
		if isText && entering {
			all.Write(piece.Value(source))
		}
		if isText && entering && piece.SoftLineBreak() || node.Type() == ast.TypeBlock && !entering {
			all.WriteByte('\n')
		}
		return ast.WalkContinue, nil
	})
	return strings.TrimSpace(all.String())
}

var notInAnchor = regexp.MustCompile(`[^\pL\pN_ -]`)

// anchorOf numbers the repeats of a heading.
func anchorOf(heading string, seen map[string]int) string {
	anchor := strings.ReplaceAll(notInAnchor.ReplaceAllString(strings.ToLower(heading), ""), " ", "-")
	seen[anchor]++
	if seen[anchor] > 1 {
		return fmt.Sprint(anchor, "-", seen[anchor]-1)
	}
	return anchor
}
