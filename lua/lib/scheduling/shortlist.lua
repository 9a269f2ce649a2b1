-- The backends that are worth a look, so that the work does not grow with the fleet.
local pools = require('fleet/pools')

local shortlist = {}

-- How many members of each pool share the lowest score, how many in all, and that score.
local function count_ties(tx, searched, pages, size)
  local lowest, counts, total = pools.FULL, {}, 0
  for _, page in ipairs(pages) do
    lowest = math.min(lowest, tonumber(page[2]) or pools.FULL)
  end
  for i, page in ipairs(pages) do
    local count = 0
    while lowest < pools.FULL and tonumber(page[2]) == lowest and page[2 * count + 2] == page[2] do
      count = count + 1
    end
    counts[i] = count == size and pools.count(tx, searched[i], lowest) or count
    total = total + counts[i]
  end
  return counts, total, lowest
end

-- Calls visit(address, score, turn) for the first `size` of each pool, if could_win(pool, score).
-- Ties begin with the one whose turn it is, and each comes with the turn that it would take. Each
-- pool has its own counter: a shared one would always pair the same prefiller and decoder.
-- Returns whether the pools may have others that are not full.
function shortlist.visit(tx, searched, size, could_win, visit)
  local pages = {}
  for i, pool in ipairs(searched) do
    pages[i] = pools.range(tx, pool, 0, size)
  end
  local counts, total, lowest = count_ties(tx, searched, pages, size)
  local last_turn, has_more = total > 1 and pools.turn(tx, searched[1]), total > size
  for step = 1, last_turn and math.min(total, size) or 0 do
    local i, place = 1, (last_turn + step) % total
    while place >= counts[i] do
      i, place = i + 1, place - counts[i]
    end
    if could_win(searched[i], lowest) then
      visit(pages[i][2 * place + 1] or pools.range(tx, searched[i], place, 1)[1], lowest, last_turn + step)
    end
  end
  for i, page in ipairs(pages) do
    local at = last_turn and 2 * counts[i] + 1 or 1
    while page[at] and could_win(searched[i], tonumber(page[at + 1])) do
      visit(page[at], tonumber(page[at + 1]))
      at = at + 2
    end
    has_more = has_more or (#page == 2 * size and tonumber(page[2 * size]) < pools.FULL)
  end
  return has_more
end

return shortlist
