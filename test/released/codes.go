package released

import (
	"go/ast"
	"go/types"
	"slices"
	"strings"
)

// CodeArguments returns all that a package passes for a parameter named code, apart from such a parameter that it hands on.
func CodeArguments(source []*ast.File) (arguments []ast.Expr) {
	positions := codePositions(source)
	for _, file := range source {
		for node := range ast.Preorder(file) {
			call, ok := node.(*ast.CallExpr)
			if !ok {
				continue
			}
			callee := types.ExprString(call.Fun)
			i, takesCode := positions[callee[strings.LastIndex(callee, ".")+1:]]
			if takesCode && types.ExprString(call.Args[i]) != "code" {
				arguments = append(arguments, call.Args[i])
			}
		}
	}
	return arguments
}

// codePositions has, by the name of each function with a parameter named code, which of them that is.
func codePositions(source []*ast.File) map[string]int {
	positions := map[string]int{}
	for _, file := range source {
		for _, declaration := range file.Decls {
			function, ok := declaration.(*ast.FuncDecl)
			if !ok {
				continue
			}
			var parameters []*ast.Ident
			for _, field := range function.Type.Params.List {
				parameters = append(parameters, field.Names...)
			}
			if i := slices.IndexFunc(parameters, func(p *ast.Ident) bool { return p.Name == "code" }); i >= 0 {
				positions[function.Name.Name] = i
			}
		}
	}
	return positions
}
