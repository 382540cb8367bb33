"""Reading the report's page in a browser."""

import shlex

from playwright.sync_api import expect

HOSTILE = "</script><b>x</b> $a$ 'q'"
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}


class Chart:
    """Its numbers are positions, which on a log scale are logarithms."""

    def __init__(self, page, name):
        self.page, self.node = page, page.locator(f'[id="figure-{name}"]')
        self.node.evaluate("node => node.scrollIntoView({block: 'center'})")
        # The observer reports what has come near after the next frame.
        page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(() => setTimeout(done))))")
        expect(self.node.locator(".main-svg").first).to_be_visible(timeout=30_000)

    def read(self, expression):
        return self.node.locator(".js-plotly-plot").evaluate(f"plot => {expression}")

    def after(self, action):
        drawn = self.node.get_attribute("data-drawn")
        action()
        expect(self.node).not_to_have_attribute("data-drawn", drawn, timeout=30_000)

    def choose(self, name):
        self.after(lambda: self.node.locator("select").select_option(name))

    def marks(self, mark):
        return self.read(f"plot.data.filter(trace => trace.meta === '{mark}')")

    def by_contestant(self, mark):
        return {int(trace["uid"][1:].partition("x")[0]): trace for trace in self.marks(mark)}

    def place(self, x, y):
        """In the window."""
        box, axes = self.node.locator(".nsewdrag").bounding_box(), "plot._fullLayout"
        return box["x"] + self.read(f"{axes}.xaxis.d2p({x})"), box["y"] + self.read(f"{axes}.yaxis.d2p({y})")

    def drag(self, start, end):
        def action():
            self.page.mouse.move(*self.place(*start))
            self.page.mouse.down()
            self.page.mouse.move(*self.place(*end), steps=4)
            self.page.mouse.up()

        self.after(action)

    def pin(self, x, y):
        """The card of that point."""
        self.page.keyboard.press("Escape")
        self.page.mouse.move(*self.place(x, y))
        expect(card := self.page.locator("#card")).to_be_visible()
        self.page.wait_for_timeout(400)  # Two clicks in less would reset the view.
        self.page.mouse.click(*self.place(x, y))
        expect(card.get_by_role("button", name="Close")).to_be_visible()
        return card

    def command(self):
        return self.node.locator("details code").text_content()

    def on_paper(self, results):
        """The figure that its command draws."""
        _, _, _, kind, *words = shlex.split(self.command())
        pairs = [word.removeprefix("--").partition("=") for word in words]
        options = {name: value or True for name, _, value in pairs if name not in ("only", "to")}
        return results.plot(kind, only=[value for name, _, value in pairs if name == "only"], **options)


def every_chart(page):
    names = page.locator("figure").evaluate_all("nodes => nodes.map(node => node.id.slice('figure-'.length))")
    return (Chart(page, name) for name in names)
