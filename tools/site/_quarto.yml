project:
  type: website
  render: [index.md, reference.md, CHANGELOG.md, CONTRIBUTING.md, data_cards/README.md, data_cards/*.md, nbs/**/*.ipynb]

website:
  title: abc-cct
  search: true
  sidebar:
    style: docked
    collapse-level: 1
    contents:
      - text: Overview
        href: index.md
      - text: The book
        href: nbs/index.ipynb
      - section: "Part 1: ABC"
        contents: nbs/1_abc/*.ipynb
      - section: "Part 2: CCT-Net"
        contents: nbs/2_cct_net/*.ipynb
      - section: "Part 3: what we add"
        contents: nbs/3_beyond/*.ipynb
      - section: The guide
        contents:
          - nbs/guide/own_photos.ipynb
          - nbs/guide/weekly.ipynb
          - nbs/guide/command_line.ipynb
          - nbs/guide/shelves.ipynb
          - nbs/guide/clips.ipynb
          - nbs/guide/serving.ipynb
          - nbs/guide/own_network.ipynb
          - nbs/guide/own_encoder.ipynb
          - nbs/guide/training.ipynb
          - nbs/guide/comparing.ipynb
          - nbs/guide/scale.ipynb
          - nbs/guide/paper_scale.ipynb
          - nbs/guide/hosted.ipynb
          - nbs/guide/own_parts.ipynb
      - reference.md
      - section: The internals
        contents: nbs/internals
      - section: Data cards
        href: data_cards/README.md
        contents: data_cards/*.md
      - CHANGELOG.md
      - CONTRIBUTING.md

execute:
  enabled: false

format:
  html:
    theme: default
    css: style.css
    toc: true
    html-math-method: mathml # Browsers draw it themselves, so the site works offline.
    grid:
      body-width: 960px
