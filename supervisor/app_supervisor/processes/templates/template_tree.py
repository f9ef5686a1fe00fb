"""Find or make the template that an app's next worker is forked from.

Templates form a tree, so that each shares the memory of those above it. The base is a new interpreter,
for all apps with the same recipe. Its forks import the frameworks that those apps use. Under
`preload_app`, one more fork imports the app itself.

An app that has its recipe to itself, as with its own virtualenv, is forked straight from the base. A
template of frameworks would share them with nobody, and add two thirds to the app's memory.
"""

import asyncio
import os
from weakref import WeakKeyDictionary

from anyio import to_thread
from anyio.abc import TaskGroup

from app_supervisor.config.settings import AppSettings
from app_supervisor.processes.children.children import Children
from app_supervisor.processes.code import Code
from app_supervisor.processes.templates import template_choice
from app_supervisor.processes.templates.recipe import Recipe
from app_supervisor.processes.templates.site_hooks import has_site_hooks
from app_supervisor.processes.templates.start_attempt import StartAttempt
from app_supervisor.processes.templates.template_handle import Message, TemplateHandle, TemplateStage

_SHARING_TRIES = 4  # a template can turn out stale, or fail on one framework
_SETUP_SECONDS = 60  # so that one app's short start_timeout does not end a template that others wait for


class TemplateTree:
    def __init__(self, tasks: TaskGroup, children: Children) -> None:
        self._tasks = tasks
        self._children = children
        self._templates: set[TemplateHandle] = set()  # until each is gone
        self._bases: dict[Recipe, TemplateHandle] = {}  # the newest for each recipe
        self._reads: dict[Recipe, frozenset[str]] = {}  # by the recipe that leaves them out
        self._recipes: dict[str, Recipe] = {}  # each app's at its last start, whichever release it was in
        # The template that each deploy last started from.
        self._origins: WeakKeyDictionary[Code, TemplateHandle] = WeakKeyDictionary()

    # Finding a worker's template.

    async def find(self, start: StartAttempt) -> TemplateHandle:
        """Return a ready template, preferring the one that this code last started from."""
        if template := self._origins.get(start.code):
            start.use(template)
        if template is None or not await template.is_usable(start.fresh_after):
            template = await self._find_base(start)
            if not start.pinned:
                start.code = Code(start.settings.directory, template.code, start.code.location)
            if start.settings.preload is None:
                template = await self._find_frameworks(template, start)
            start.code.shared = start.settings.preload or tuple(sorted(start.frameworks or ()))
            if not start.settings.preload_app:
                self._origins[start.code] = template
        await start.wait_for(template)
        return template

    async def preload_app(self, parent: TemplateHandle, start: StartAttempt) -> TemplateHandle:
        """A template that has imported the app. `parent` is what `find` gave."""
        # The old template may hold a resource that the new import needs.
        if start.settings.exclusive and not start.pinned:
            for older in self.supersede(start.name, None):
                await asyncio.wait([older.gone])
        template = self._origins.get(start.code)
        if template is None or not template.app or template.failure:
            setup = {"pinned": start.pinned, "directory": start.settings.directory}
            setup["assignment"] = start.assignment().SerializeToString().hex()
            template = self._add(parent.recipe, parent, start.code, setup, None, app=start.name)
            self._origins[start.code] = template
        await start.wait_for(template)
        return template

    # Which templates to keep.

    def shares_nothing(self, start: StartAttempt) -> bool:
        """Whether the app has one worker, and a recipe that no other app has.

        A supervisor's only app does not count, since the cost of its quicker recovery is paid just once.
        """
        own = self._recipes[start.name]
        others = (recipe for name, recipe in self._recipes.items() if name != start.name)
        return start.settings.workers[1] == 1 and len(self._recipes) > 1 and own not in others

    def is_dispensable(self, template: TemplateHandle, start: StartAttempt) -> bool:
        """Whether a recovery of an app that shares nothing would run the same code without its template.

        One that imports its frameworks itself needs its virtualenv to be whole in any case.
        """
        inherited = self._children.inherited
        return start.code.imports_own_frameworks and not has_site_hooks(template.recipe, inherited)

    def keep_only(self, apps: list[tuple[AppSettings, Code | None]]) -> None:
        wanted = {template for template in self._templates if template.users}
        bases = set()  # of apps that have no template of their own yet
        for settings, code in apps:
            if code and (origin := self._origins.get(code)) and not origin.failure:
                wanted.add(origin)
            else:
                bases.add(self._bases.get(self._recipe(settings, code)))
        wanted |= {template for template in self._templates if template.base in bases and not template.app}
        for template in list(wanted):
            while template.parent:
                wanted.add(template := template.parent)
        for template in self._templates - wanted:
            template.retire()

    def supersede(self, name: str, code: Code | None) -> list[TemplateHandle]:
        """Retire each template that holds another deploy of this app, once its workers are gone."""
        older = [one for one in self._templates if one.app == name and one.code is not code]
        for template in older:
            template.superseded = True
            if not template.users:
                template.retire()
        return older

    # Base templates.

    def _recipe(self, settings: AppSettings, code: Code | None) -> Recipe:
        plain = Recipe.of(settings, code)
        reads = self._reads.get(plain)
        return Recipe.of(settings, code, reads) if reads and settings.env else plain

    async def _find_base(self, start: StartAttempt) -> TemplateHandle:
        """Return a ready base template. If its libraries read a variable that the app sets, find another."""
        plain = Recipe.of(start.settings, start.code)
        if start.settings.env and has_site_hooks(plain, self._children.inherited):
            self._reads[plain] = frozenset({"*"})  # they run before reads can be recorded
        while True:
            recipe = self._recipe(start.settings, start.code)
            self._recipes[start.name] = recipe._replace(python=start.settings.python, directory="")
            template = await self._base_for(recipe, start)
            await start.wait_for_setup(template)
            self._reads[plain] = self._reads.get(plain, frozenset()) | template.reads
            if self._recipe(start.settings, start.code) == recipe:
                await start.wait_for(template)
                return template

    async def _base_for(self, recipe: Recipe, start: StartAttempt) -> TemplateHandle:
        if recipe.holds_own_code and start.pinned:
            template = self._origins.get(start.code)  # another worker of the app may have made it just now
            if template is None or template.failure or template.recipe != recipe:
                template = self._origins[start.code] = self._start_base(recipe, start, start.code)
            return template
        while template := self._bases.get(recipe):
            start.use(template)
            if await template.is_usable(start.fresh_after) and not await _has_old_code(template):
                return template
            if self._bases.get(recipe) is template:
                del self._bases[recipe]  # if it lives, it is kept for the recoveries of apps that use it
        code = Code(recipe.directory) if recipe.holds_own_code else None
        template = self._bases[recipe] = self._start_base(recipe, start, code)
        return template

    def _start_base(self, recipe: Recipe, start: StartAttempt, code: Code | None) -> TemplateHandle:
        self._children.folder.restore()
        setup = {
            "front": os.getpid(),
            "preload": recipe.preload,
            "loop": recipe.loop,
            "directory": recipe.directory if code else "",
            "pinned": code is start.code,
            "is_shared": not start.code.imports_own_frameworks,
        }
        return self._add(recipe, None, code, setup, max(start.settings.start_timeout, _SETUP_SECONDS))

    # Templates of frameworks.

    def share_less(self, start: StartAttempt) -> bool:
        """Share fewer frameworks with an app that a shared one broke. Returns False if it shared none."""
        shared = frozenset[str](start.code.shared if start.settings.preload is None else ())
        start.frameworks = template_choice.less(shared)
        self._origins.pop(start.code, None)
        return start.frameworks != shared

    async def _find_frameworks(self, base: TemplateHandle, start: StartAttempt) -> TemplateHandle:
        """A template that has the app's frameworks. Apps that start together get one between them."""
        if start.frameworks is None and start.pinned:
            start.frameworks = frozenset(start.code.shared)
        elif start.frameworks is None:
            start.frameworks = await base.survey(start.settings.app.partition(":")[0], start.code.directory)
            if start.frameworks and self.shares_nothing(start):
                start.frameworks, start.code.imports_own_frameworks = frozenset(), True
        for _ in range(_SHARING_TRIES):
            start.frameworks -= base.unshareable
            # All steps are asked for before any is waited for, so that each gathers from all apps.
            chain = [
                self._closest_or_new(base, step, start) for step in template_choice.steps(start.frameworks)
            ]
            for template in chain:
                await start.wait_for_setup(template)
            if all([await template.is_usable(start.fresh_after) for template in chain]):
                return chain[-1] if chain else base
        start.frameworks = frozenset()
        return base

    def _closest_or_new(
        self, base: TemplateHandle, wanted: frozenset[str], start: StartAttempt
    ) -> TemplateHandle:
        template = parent = template_choice.closest(base, self._templates, wanted)
        if not template_choice.serves(parent, wanted):
            template = self._add(base.recipe, parent, None, {}, _SETUP_SECONDS)
        if template.stage is TemplateStage.GATHERING:
            template.frameworks |= wanted
        start.use(template)
        return template

    def _add(
        self,
        recipe: Recipe,
        parent: TemplateHandle | None,
        code: Code | None,
        setup: Message,
        seconds: float | None,
        app: str = "",
    ) -> TemplateHandle:
        async def run() -> None:
            await template.run(setup, seconds)
            self._templates.remove(template)
            if self._bases.get(recipe) is template:
                del self._bases[recipe]

        template = TemplateHandle(self._children, recipe, parent, code, app)
        self._templates.add(template)
        self._tasks.start_soon(run)
        return template


async def _has_old_code(template: TemplateHandle) -> bool:
    return bool(template.code and await to_thread.run_sync(template.code.differs_from_disk))
