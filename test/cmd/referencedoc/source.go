package main

import (
	"go/ast"
	"go/doc/comment"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// parse reads a Go file, or all below a directory, without tests.
func (p *page) parse(root string) (files []*ast.File) {
	err := filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.ParseComments)
		if err == nil {
			files = append(files, file)
		}
		return err
	})
	if err != nil {
		p.fail("%w", err)
	}
	return files
}

// nodes returns those of one type, in the order of the source.
func nodes[Wanted, Root ast.Node](roots ...Root) (found []Wanted) {
	for _, root := range roots {
		for node := range ast.Preorder(root) {
			if wanted, ok := node.(Wanted); ok {
				found = append(found, wanted)
			}
		}
	}
	return found
}

// textOf joins a sum of strings and the given constants. Anything else counts as "".
func textOf(e ast.Expr, constants map[string]ast.Expr) string {
	switch e := e.(type) {
	case *ast.BinaryExpr:
		return textOf(e.X, constants) + textOf(e.Y, constants)
	case *ast.Ident:
		return textOf(constants[e.Name], constants)
	case *ast.BasicLit:
		text, _ := strconv.Unquote(e.Value)
		return text
	}
	return ""
}

var description = regexp.MustCompile("^`?([^` ]+?)`?(?: \\((?:(Normal or Warning|Normal|Warning) )?(?:on )?([^)]+)\\))?: (.+)$")

// describe reads "name: Text", "name (detail): Text" or "name (Warning on detail): Text". Anything else gives no name.
func describe(text string) entry {
	match := description.FindStringSubmatch(strings.Join(strings.Fields(text), " "))
	if match == nil {
		return entry{}
	}
	return entry{name: match[1], eventType: match[2], detail: match[3], text: match[4]}
}

// constantsIn returns those that spell out their value, each with its own comment.
func constantsIn(files []*ast.File) (specs []*ast.ValueSpec) {
	for _, declaration := range nodes[*ast.GenDecl](files...) {
		if declaration.Tok != token.CONST {
			continue
		}
		for _, spec := range nodes[*ast.ValueSpec](declaration) {
			if !declaration.Lparen.IsValid() {
				spec.Doc = declaration.Doc
			}
			specs = append(specs, spec)
		}
	}
	return slices.DeleteFunc(specs, func(spec *ast.ValueSpec) bool { return len(spec.Values) == 0 })
}

// constants describes each string constant whose Go name and type, with a space between them, match.
// Values take the place of Go names.
func (p *page) constants(files []*ast.File, pattern string) (entries []entry) {
	values, isWanted := map[string]ast.Expr{}, regexp.MustCompile(pattern).MatchString
	for _, spec := range constantsIn(files) {
		name := spec.Names[0].Name
		values[name] = spec.Values[0]
		if !isWanted(name + " " + types.ExprString(spec.Type)) {
			continue
		}
		e := describe(spec.Doc.Text())
		if e.name != name {
			e = entry{name: name}
		}
		entries = append(entries, e)
	}
	goName := regexp.MustCompile(`\b[A-Z][a-z]+[A-Z]\w+`)
	for i, e := range entries {
		entries[i].name = textOf(values[e.name], values)
		entries[i].text = goName.ReplaceAllStringFunc(e.text, func(word string) string {
			if value := textOf(values[word], values); value != "" {
				return code(value)
			}
			return word
		})
	}
	return slices.DeleteFunc(entries, func(e entry) bool { return e.name == "" })
}

// listed returns the items of the unnumbered lists in a file's comments. They describe names that are no constants.
func (p *page) listed(path string) (entries []entry) {
	for _, file := range p.parse(path) {
		for _, group := range file.Comments {
			for _, block := range new(comment.Parser).Parse(group.Text()).Content {
				if list, ok := block.(*comment.List); ok && list.Items[0].Number == "" {
					entries = append(entries, p.items(list)...)
				}
			}
		}
	}
	return entries
}

func (p *page) items(list *comment.List) (entries []entry) {
	for _, item := range list.Items {
		text := string(new(comment.Printer).Comment(&comment.Doc{Content: item.Content}))
		e := describe(text)
		if e.name == "" {
			p.fail("%q does not have the form \"name: Text\"", text)
		}
		entries = append(entries, e)
	}
	return entries
}

// listedFor is listed for a file that must describe exactly the names that the code uses.
func (p *page) listedFor(path string, used []string) []entry {
	entries := p.listed(path)
	for _, name := range used {
		if !slices.ContainsFunc(entries, func(e entry) bool { return e.name == name }) {
			p.fail("%s has no description in %s", name, path)
		}
	}
	for _, e := range entries {
		if !slices.Contains(used, e.name) {
			p.fail("%s describes %s, which the code does not use", path, e.name)
		}
	}
	return entries
}

func sorted(entries []entry) []entry {
	slices.SortStableFunc(entries, func(a, b entry) int { return strings.Compare(a.name, b.name) })
	return entries
}
